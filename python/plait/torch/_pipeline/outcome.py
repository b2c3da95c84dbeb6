"""Gives all ranks of all replicas the same end of a step: its loss, or its error."""

import math
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _core
from plait._errors import Error, MismatchError
from plait.pipeline import NodeError, Runner
from plait.torch._pipeline.agreement import first_failure
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.step import Step


def stages_disagree() -> MismatchError:
    return MismatchError(
        "plait: the stages of a Pipeline disagree: some called step(), and the rest evaluate() or "
        "predict()"
    )


def require_none_training(training: Runner, stages: _core.Group, timeout: float | None) -> None:
    """Makes an empty training step, which a rank that is in step() cannot miss.

    So the check costs step() nothing. The runner raises MismatchError if that rank has a batch.
    """
    training.step(0, timeout=timeout)
    _sum_over_stages(stages, Step(1), training=False)


def with_global_rank(error: NodeError, groups: PipelineGroups) -> NodeError:
    """On another backend than Plait, the copies of a sharded pipeline all count ranks from 0."""
    own = error.ranks[0]
    if (rank := groups.global_ranks.get(own, own)) == own:
        return error
    text = str(error).replace(f" on rank {own} ", f" on rank {rank} ", 1)
    renamed = NodeError(text, [rank], error.node)
    renamed.__cause__ = error.__cause__
    return renamed


def _end_checkpoints(error: Error) -> None:
    """In PyTorch 2.11 a checkpoint that raises keeps its hooks on while its frame exists.

    They would take the saved tensors of the next step.
    """
    for frame, _ in traceback.walk_tb(getattr(error.__cause__, "__traceback__", None)):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            frame.clear()


def agree_on_outcome(
    groups: PipelineGroups, step: Step, training: bool, error: Error | None
) -> tuple[Tensor, float] | Error:
    """The mean loss and the factor that corrects the gradients, or the first replica's error.

    All ranks of this replica must pass the same `error`.
    """
    if error is not None:
        _end_checkpoints(error)
    *sums, divisor = [0.0] * 4 if error else _sum_over_stages(groups.stages, step, training)
    if (group := groups.replicas) is not None:
        totals = np.array([*sums, training, error is not None], np.float64)
        group.all_reduce(totals)
        *sums, trainers, failures = totals.tolist()
        if 0 < trainers < group.size:
            raise MismatchError(
                f"plait: the replicas of a Pipeline disagree: {trainers:.0f} of {group.size} "
                "called step(), and the rest evaluate() or predict()"
            )
        if failures:
            error = _first_error(group, error)
    if error is not None:
        return error
    loss_sum, weight, is_double = sums
    dtype = torch.float64 if is_double else torch.float32
    loss = torch.tensor(loss_sum / weight if weight else math.nan, dtype=dtype, device="cpu")
    return loss, divisor / weight if weight else 0.0


def _sum_over_stages(group: _core.Group, step: Step, training: bool) -> list[float]:
    own = [step.loss_sum, step.weight, step.is_double, step.divisor, training]
    totals = np.array(own, np.float64)
    group.all_reduce(totals)
    *sums, trainers = map(float, totals.tolist())
    if 0 < trainers < group.size:
        raise stages_disagree()
    return sums


def _first_error(group: _core.Group, error: Error | None) -> Error | None:
    """The replica that it came from keeps its own object, which has the cause."""
    first = first_failure(group, _arguments_of(error))
    return error if _arguments_of(first) == _arguments_of(error) else first


def _arguments_of(error: Error | None) -> list[Any] | None:
    return None if error is None else [str(error), error.ranks, getattr(error, "node", None)]
