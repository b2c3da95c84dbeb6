"""Finds the newest good checkpoint that any member can read, when no member has the state."""

import contextlib
import math
from pathlib import Path

from plait import _core
from plait._errors import Error, MismatchError
from plait._state_codec import Snapshot
from plait._text import warn
from plait.torch._elastic import checkpoint_file
from plait.torch._elastic.checkpoints import Checkpoints
from plait.torch._elastic.messages import gather_json
from plait.torch._elastic.state import Description, first_difference


def find_checkpoint(
    group: _core.Group, checkpoints: Checkpoints | None, description: Description
) -> tuple[int, int, str, Snapshot | None] | None:
    """A collective. Returns the step, the one member that has read it, the file, and the content.

    Only that member gets the content. Returns None if no member has any checkpoint.
    """
    untried = _candidates(checkpoints)
    damaged = []
    while offers := _gather_offers(group, untried):
        reader = max(offers, key=lambda rank: (offers[rank][0], -rank))
        identity = offers[reader]
        snapshot, outcome = None, None
        if group.rank == reader:
            snapshot, outcome = _try_reading(untried[identity], description)
        kind, text = gather_json(group, outcome, group.timeout)[reader]
        if kind == "good":
            return identity[0], reader, text, snapshot
        if kind != "damaged":
            raise (MismatchError if kind == "mismatch" else Error)(text)
        damaged.append(text)
        # Members that share the folder need not read the same file again.
        if checkpoints is not None and identity in untried:
            checkpoints.damaged.add(untried.pop(identity))
    if damaged:
        raise Error(
            f"plait: no checkpoint can be read: {'; '.join(damaged)}. To start from step 0, move "
            "those files away"
        )
    return None


def _candidates(checkpoints: Checkpoints | None) -> dict[tuple[int, ...], Path]:
    """The files by their step, size and time, which identify a file on any host. Newest first."""
    if checkpoints is None:
        return {}
    checkpoints.remove_drafts(math.inf)
    found: dict[tuple[int, ...], Path] = {}
    for step, path in checkpoints.saved():
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            found[step, status.st_size, status.st_mtime_ns, status.st_ino] = path
    return found


def _gather_offers(
    group: _core.Group, untried: dict[tuple[int, ...], Path]
) -> dict[int, tuple[int, ...]]:
    offers = gather_json(group, next(iter(untried), None), group.timeout)
    return {rank: tuple(offer) for rank, offer in enumerate(offers) if offer}


def _try_reading(path: Path, description: Description) -> tuple[Snapshot | None, tuple[str, str]]:
    try:
        snapshot, saved = checkpoint_file.read(path)
    except (checkpoint_file.DamagedError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        warn(f"skipping the damaged checkpoint {path}: {cause}")
        return None, ("damaged", f"{path}: {cause}")
    except Error as error:
        return None, ("refused", str(error))
    if difference := first_difference(description, saved):
        subject, ours, theirs = difference
        text = f"{subject} is {theirs} there, and {ours} here"
        return None, ("mismatch", f"plait: the checkpoint {path} is of another job: {text}")
    return snapshot, ("good", str(path))
