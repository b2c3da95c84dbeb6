"""Keeps the caller's autocast to the forward passes, and its cached casts to one call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

is_on = torch._C._is_any_autocast_enabled


def is_float16(device: torch.device) -> bool:
    kind = device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is torch.float16


def turned_off() -> AbstractContextManager[Any]:
    """For backward passes. A checkpoint turns autocast on again for what it recomputes."""
    return torch._C._DisableAutocast()


@contextmanager
def own_cache() -> Iterator[None]:
    """The caller's block may span optimiser steps, after which its cached casts are stale."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
