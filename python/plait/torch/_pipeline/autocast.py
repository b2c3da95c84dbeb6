"""Keeps the caller's autocast to the forward passes, and its cached casts to one call."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

is_on = torch._C._is_any_autocast_enabled


def turned_off() -> AbstractContextManager[Any]:
    """For backward passes. A checkpoint turns autocast on again for what it recomputes."""
    return torch._C._DisableAutocast()  # type: ignore[attr-defined,no-any-return]


@contextmanager
def own_cache() -> Iterator[None]:
    """The caller's block may span optimiser steps, after which its cached casts are stale."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(was_enabled and _cached_casts_have_gradients())
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(was_enabled)


@functools.cache
def _cached_casts_have_gradients() -> bool:
    """Some versions reuse a cast made under no_grad(), as a reentrant checkpoint makes them."""
    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    with torch.autocast("cpu"):
        with torch.no_grad():
            torch.mm(weight, weight)
        with torch.enable_grad():
            return torch.mm(weight, weight).requires_grad
