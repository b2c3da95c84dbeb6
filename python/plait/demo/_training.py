"""Trains, validates and times the model. Every rank makes the same calls."""

import copy
import statistics
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from plait.demo import _recipe
from plait.demo._corpus import PADDING, Batch, Corpus

_VALIDATION_ROWS_AT_ONCE = 32
_UNTIMED_STEPS = 3  # DDP rebuilds its buckets in the second step.


def _own_rows(batch: Batch) -> Batch:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return batch[0][rank::ranks], batch[1][rank::ranks]


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return torch.optim.AdamW(
        [
            {"params": matrices, "weight_decay": _recipe.WEIGHT_DECAY},
            {"params": vectors, "weight_decay": 0.0},
        ],
        betas=_recipe.BETAS,
        fused=True,
    )


def update(model: nn.Module, optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Clips the gradients and applies them."""
    nn.utils.clip_grad_norm_(model.parameters(), _recipe.MAX_GRADIENT_NORM)
    for parameters in optimizer.param_groups:
        parameters["lr"] = learning_rate
    optimizer.step()


class Trainer:
    """One model with its optimiser and its batches, on one process group."""

    def __init__(
        self, model: nn.Module, corpus: Corpus, group: dist.ProcessGroup | None = None
    ) -> None:
        self.model = DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
        self._batches = corpus.training_batches()
        self._optimizer = make_optimizer(model)

    def step(self, learning_rate: float) -> float:
        """Returns the mean loss of this rank's rows."""
        inputs, targets = _own_rows(next(self._batches))
        loss = cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())
        # DDP averages over ranks, so weigh each by its rows, for batches that do not divide.
        weight = len(inputs) * dist.get_world_size() / _recipe.BATCH_SIZE
        self._optimizer.zero_grad()
        torch.autograd.backward(loss * weight)
        update(self.model, self._optimizer, learning_rate)
        return loss.item()


@torch.no_grad()
def validate(model: nn.Module, corpus: Corpus) -> tuple[float, int]:
    """Returns the mean loss on held-out text, and the number of characters that it covers."""
    rows = corpus.validation_rows()
    inputs, targets = _own_rows(rows)
    total = torch.zeros((), dtype=torch.float64)
    for start in range(0, len(inputs), _VALIDATION_ROWS_AT_ONCE):
        part = slice(start, start + _VALIDATION_ROWS_AT_ONCE)
        logits = model(inputs[part]).flatten(0, 1)
        total += cross_entropy(logits, targets[part].flatten(), reduction="sum")
    dist.all_reduce(total)
    characters = int((rows[1] != PADDING).sum())
    return total.item() / characters, characters


def time_steps(
    model: nn.Module, corpus: Corpus, groups: Mapping[str, dist.ProcessGroup | None], rounds: int
) -> dict[str, float]:
    """Returns the median seconds that a step takes on each group, by the slowest rank's clock.

    Each group trains its own copy of `model` on the same batches. In a round each takes one
    step, and they take turns to go first, so that drift and warm caches favour none.
    """
    trainers = [Trainer(copy.deepcopy(model), corpus, group) for group in groups.values()]
    seconds = torch.zeros(len(trainers), _UNTIMED_STEPS + rounds, dtype=torch.float64)
    for number in range(seconds.shape[1]):
        for turn in range(len(trainers)):
            which = (number + turn) % len(trainers)
            dist.barrier()
            start = time.perf_counter()
            trainers[which].step(_recipe.FINAL_RATE)
            seconds[which, number] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    timed = seconds[:, _UNTIMED_STEPS:].tolist()
    return dict(zip(groups, map(statistics.median, timed), strict=True))
