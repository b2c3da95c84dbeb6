"""Reads the timeouts that a program has given to a torch process group."""

from contextlib import suppress

import torch.distributed as dist


def timeouts_of(group: dist.ProcessGroup) -> list[float]:
    """In seconds, one for each backend that has one."""
    timeouts = []
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):  # Not every backend has options.
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return timeouts
