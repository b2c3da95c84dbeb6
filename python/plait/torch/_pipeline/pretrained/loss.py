"""The model's own loss, as the sum and the count that Pipeline averages over micro-batches."""

from typing import Any

from torch import Tensor

from plait._errors import ArgumentError

IGNORED = -100


def next_token_loss(model: Any, logits: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
    if labels is None:
        raise ArgumentError(
            'plait: pass labels as the second argument, or as the batch\'s "labels"'
        )
    if not isinstance(labels, Tensor) or labels.shape != logits.shape[:2]:
        found = tuple(labels.shape) if isinstance(labels, Tensor) else type(labels).__name__
        raise ArgumentError(
            f"plait: labels must be a tensor of the shape of input_ids, {tuple(logits.shape[:2])} "
            f"in this micro-batch, not {found}"
        )
    total = model.loss_function(
        logits=logits, labels=labels, vocab_size=logits.shape[-1], num_items_in_batch=1
    )
    return total, (labels[:, 1:] != IGNORED).sum()
