"""What the writers of checkpoints share."""

import os
from pathlib import Path


def sync_to_disk(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, would survive a power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
