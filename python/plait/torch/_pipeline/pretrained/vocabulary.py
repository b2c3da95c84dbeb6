"""Resizes the embedding and the head of a model of which only some weights are loaded."""

from typing import Any

import torch
from torch import Tensor

from plait.torch._pipeline.pretrained.loading import aliases, assign


def resize_vocabulary(model: Any, size: int) -> None:
    """Transformers' own method needs both modules loaded, and draws the new rows at random."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    places = aliases(model.state_dict(keep_vars=True))
    for old in dict.fromkeys([*embedding.parameters(), *head.parameters()]):
        assign(model, places[id(old)], old, _with_rows(old.detach(), size))
    embedding.num_embeddings = head.out_features = size
    model.config.get_text_config().vocab_size = model.vocab_size = size


def _with_rows(old: Tensor, count: int) -> Tensor:
    """New rows are the mean of the old ones, which gives their tokens the mean logit."""
    added = old.mean(0).expand(max(0, count - len(old)), *old.shape[1:])
    return torch.cat([old[:count], added])
