"""Runs the user's loss and its backward pass on this rank's shards of a step."""

import contextlib
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait._tensors import Bytes
from plait.torch._elastic.buffers import StepBuffers
from plait.torch._elastic.gradients import Partial, add_partials, take_gradients
from plait.torch._elastic.plan import halves
from plait.torch._elastic.seeds import seed_generators

Loss = Callable[[int, int], Tensor | tuple[Tensor, Any]]

NO_COUNT = -1.0  # The count of a loss that is a mean already.


@dataclass
class ShardResults:
    """What one rank has computed in one attempt at a step.

    Attributes:
        partials: The gradients' sum for each of its subtrees.
        losses: Each shard's loss and count.
        buffers: The buffers that shard 0 changed, if this rank holds it.
        error: What the user's code raised. The other fields are then incomplete.
        interrupted: The group broke, so the remaining shards were skipped.
    """

    partials: list[Partial] = field(default_factory=list)
    losses: list[tuple[float, float]] = field(default_factory=list)
    buffers: dict[int, Bytes] = field(default_factory=dict)
    error: Exception | None = None
    interrupted: bool = False


class _InterruptedError(Exception):
    pass


@dataclass
class ShardRunner:
    """Serves all attempts at one step, and keeps its sums from one to the next."""

    loss: Loss
    parameters: Sequence[Tensor]
    buffers: StepBuffers
    seed: int
    step: int
    shards: int
    _sums: dict[range, Partial] = field(default_factory=dict)
    _losses: dict[int, tuple[float, float]] = field(default_factory=dict)
    _changed_buffers: dict[int, Bytes] = field(default_factory=dict)

    def run(self, subtrees: list[range], is_broken: Callable[[], bool]) -> ShardResults:
        """Leaves the buffers as they were, and every `.grad` None."""
        held = [shard for node in subtrees for shard in node]
        self._sums = {
            node: partial
            for node, partial in self._sums.items()
            if held and held[0] <= node.start and node[-1] <= held[-1]
        }
        self._losses = {shard: self._losses[shard] for node in self._sums for shard in node}
        results = ShardResults()
        self._clear_gradients()
        try:
            for node in subtrees:
                self._add_sum(node, is_broken)
            results.partials = [self._sums[node] for node in subtrees]
        except _InterruptedError:
            results.interrupted = True
        except Exception as error:
            results.error = error
            self._clear_gradients()
            self.forget_sums()
        finally:
            torch.clear_autocast_cache()
        results.losses = [self._losses[each] for each in takewhile(self._losses.__contains__, held)]
        results.buffers = self._changed_buffers if 0 in held else {}
        return results

    def forget_sums(self) -> None:
        """Call it before the partials of a result are consumed."""
        self._sums = {}

    def _add_sum(self, node: range, is_broken: Callable[[], bool]) -> None:
        """It adds at most one sum for each level of the tree, also if it is interrupted."""
        if node in self._sums:
            return
        if len(node) > 1:
            left, right = halves(node)
            self._add_sum(left, is_broken)
            self._add_sum(right, is_broken)
            self._sums[node] = add_partials(self._sums.pop(left), self._sums.pop(right))
        elif is_broken():
            raise _InterruptedError
        else:
            self._sums[node] = self._gradients_of(node.start)

    def _gradients_of(self, shard: int) -> Partial:
        try:
            self._losses[shard] = self._run_shard(shard)
            self.buffers.check_shapes()
            if shard == 0:
                self._changed_buffers = self.buffers.changes()
        finally:
            self.buffers.restore()
        return take_gradients(self.parameters)

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _run_shard(self, shard: int) -> tuple[float, float]:
        seed_generators(self.seed, self.step, shard)
        torch.clear_autocast_cache()  # An autocast around backward() would keep its casts.
        value, count = _parse(self.loss(self.step, shard))
        if value.requires_grad:
            # A mean's divisor is known now, which saves a pass over the gradients later.
            scaled = value / self.shards if count == NO_COUNT else value
            with contextlib.ExitStack() as stack:
                for device in ("cpu", "cuda"):
                    if torch.is_autocast_enabled(device):
                        stack.enter_context(torch.autocast(device, enabled=False))
                scaled.backward()  # type: ignore[no-untyped-call]
        elif any(parameter.grad is not None for parameter in self.parameters):
            raise ArgumentError(
                "plait: the loss has called backward() itself; return the loss with its graph, and "
                "leave that call to Elastic"
            )
        return value.item(), count


def _parse(returned: object) -> tuple[Tensor, float]:
    value, count = returned, NO_COUNT
    if isinstance(returned, tuple) and len(returned) == 2:
        value, given = returned
        if isinstance(given, Tensor) and given.numel() == 1:
            given = given.item()
        if not isinstance(given, numbers.Real) or not 0 <= float(given) < math.inf:
            raise ArgumentError(
                f"plait: in a loss's (sum, count), the count must be one finite number that is not "
                f"negative, not {_describe(given)}"
            )
        count = float(given)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise ArgumentError(
            "plait: the loss must return a tensor of one floating-point element, or a pair "
            f"(sum, count), not {_describe(value)}"
        )
    return value, count


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)} and type {value.dtype}"
    if value is None or isinstance(value, numbers.Real):
        return repr(value)
    return f"a {type(value).__name__}"
