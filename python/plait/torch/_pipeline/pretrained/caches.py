"""The KV cache of one stage for one micro-batch."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin


class StageCache:
    """A cache for the whole model, in which only this stage's layers store anything.

    A model asks some layer's entry how many tokens have passed, and that layer may be in another
    stage. So each unused entry becomes an alias of a used one of its kind. Where there is none,
    one entry of that kind counts the tokens with one number for each.
    """

    def __init__(self, config: Any) -> None:
        self.cache = DynamicCache(config=config)
        self._counters: list[Any] | None = None

    def advance(self, tokens: int) -> None:
        """Call it after each forward pass."""
        if self._counters is None:
            self._counters = self._share_entries()
        for entry in self._counters:
            filler = torch.zeros(1, 1, tokens, 1)
            entry.update(filler, filler)

    def _share_entries(self) -> list[Any]:
        entries = self.cache.layers
        kinds = {_kind(entry): entry for entry in entries if _is_used(entry)}
        for index, entry in enumerate(entries):
            if not _is_used(entry):
                entries[index] = kinds.setdefault(_kind(entry), entry)
        return [e for e in kinds.values() if isinstance(e, CacheLayerMixin) and not _is_used(e)]


def _kind(entry: Any) -> tuple[type, int | None]:
    return type(entry), getattr(entry, "sliding_window", None)


def _is_used(entry: Any) -> bool:
    if isinstance(entry, CacheLayerMixin):
        return bool(entry.get_seq_length())
    state = getattr(entry, "has_previous_state", False)  # Of linear attention.
    return any(state.values()) if isinstance(state, dict) else bool(state)
