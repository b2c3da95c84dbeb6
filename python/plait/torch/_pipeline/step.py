"""What one rank's stages share during a step: the batch, the loss, and the gradients' scale."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait.pipeline import Firing
from plait.torch._pipeline import autocast
from plait.torch._pipeline.batches import map_tensors, split_targets, tensors_in
from plait.torch._pipeline.dtensors import local, multiply, whole

# A loss of at most this size, for each counted element, is taken to have no loss scale in it.
_ORDINARY_LOSS = 16


@dataclass
class Step:
    """The loss is `loss_sum / weight` over all replicas, and that weight is known only at the end.

    So backward passes divide by a provisional `divisor`, and the gradients are corrected
    afterwards. With `(sum, count)` losses the divisor doubles as the counts grow.
    A micro-batch's *shift* is how often it had doubled by then. The shift travels with the
    micro-batch's gradients, and a rank keeps what it has accumulated at the largest one so far.
    """

    replicas: int
    inputs: list[Any] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # Of each micro-batch.
    input_error: Exception | None = None  # What was wrong with the inputs.
    targets: Any = None  # The last stage cuts them at its first micro-batch.
    loss_fn: Any = None  # Without one, the last stage's outputs are kept.
    outputs: list[Any] = field(default_factory=list)
    under_autocast: bool = False
    # Gives the parameters that are being trained, and any other sums of their gradients.
    accumulators: Callable[[], tuple[list[Any], list[Tensor]]] = lambda: ([], [])

    loss_sum: float = 0.0
    weight: float = 0.0
    divisor: float = 0.0
    is_double: bool = False
    seeds: dict[float, Tensor] = field(default_factory=dict)  # Gradients of losses, by value.
    shifts: dict[int, int] = field(default_factory=dict)  # By micro-batch, unless it is 0.
    doublings: int = 0  # Of the divisor.
    accumulated_shift: int = 0
    without_gradient: list[Any] | None = None  # Of the leaves; None before the first backward pass.
    # Tensors whose history lies outside the stages' parameters, each with a detached alias.
    deferred: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    table_gradients: list[Any] = field(default_factory=list)  # Pushed at the step's end.
    table_shifts: list[int] = field(default_factory=list)  # The rest have `accumulated_shift`.

    def defer(self, tensor: Tensor) -> Tensor:
        """Returns a detached alias. finish_deferred() scales its gradient and passes that on."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        detached = tensor.detach().requires_grad_()
        self.deferred.append((tensor, detached))
        return detached

    def finish_deferred(self, factor: float) -> None:
        reached = [(tensor, own.grad) for tensor, own in self.deferred if own.grad is not None]
        if reached:
            with autocast.turned_off():
                torch.autograd.backward([x for x, _ in reached], [g * factor for _, g in reached])

    def take_loss(
        self, firing: Firing, output: Any, to_device: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the micro-batch's loss, and the gradient that starts its backward pass."""
        microbatch = firing.microbatch
        if microbatch == 0:
            self.targets = split_targets(map_tensors(self.defer, self.targets), self.rows)
        loss = self.loss_fn(output, map_tensors(to_device, self.targets[microbatch]))
        count = None
        if isinstance(loss, tuple) and len(loss) == 2:
            loss, count = loss[0], float(whole(loss[1]))
        if type(loss) is not Tensor:
            loss = whole(loss)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise ArgumentError(
                f"plait: loss_fn must return one mean or (sum, count), but its loss has {found}"
            )
        self.is_double = loss.dtype is torch.float64
        gradient = None
        if count is not None:
            gradient = self._add_sum(firing, loss.item(), count, output)
        elif rows := self.rows[microbatch]:  # The mean of no rows is NaN.
            self.divisor = self.divisor or sum(self.rows) * self.replicas
            self.loss_sum += loss.item() * rows
            self.weight += rows
            gradient = rows / self.divisor
        if self.doublings:
            self.shifts[microbatch] = self.doublings
        if gradient is None or not loss.requires_grad:
            return loss, None
        seed = self.seeds.get(gradient)
        if seed is None or seed.shape != loss.shape:
            seed = self.seeds[gradient] = torch.full_like(loss, gradient)
        return loss, seed

    def _add_sum(self, firing: Firing, total: float, count: float, output: Any) -> float:
        """Returns the gradient of `total`, after raising the divisor as far as float16 needs.

        A divisor that is too small makes gradients overflow, and one that is too large makes them
        underflow. It keeps up with two values:
        - The weight so far. That is at most the final one, so it loses no small gradients.
        - The divisor that would shrink the loss to an ordinary size, as a scaled loss needs.
        """
        if total == 0 and count == 0:
            return 0.0
        self.loss_sum += total
        self.weight += count
        needed = seen = abs(self.weight) * self.replicas
        extrapolated = seen * firing.microbatches / (firing.microbatch + 1)
        to_shrink_loss = abs(self.loss_sum) / _ORDINARY_LOSS
        if to_shrink_loss > max(seen, self.divisor):
            plausible = self._plausible_weight(total, count, extrapolated)
            needed = max(seen, min(to_shrink_loss, plausible))
        # Each change costs a pass over the gradients, so leave room for the weight to double.
        with_room = max(needed, min(extrapolated, 2 * seen))
        if not self.divisor:
            # Wider types can afford the extrapolated weight, which is final if counts are equal.
            first = with_room if _has_float16(output) else max(needed, extrapolated)
            self.divisor = first if 0 < first < math.inf else 1.0
        elif self.divisor < needed <= with_room < math.inf:
            doublings = math.ceil(math.log2(with_room / self.divisor))
            self.doublings += doublings
            self.divisor = math.ldexp(self.divisor, doublings)
        return 1 / self.divisor

    def _plausible_weight(self, total: float, count: float, extrapolated: float) -> float:
        """How large a divisor a large loss may get: the final weight, as far as it can be guessed.

        The counts so far may be unusually small. So the guess also rises to the divisor that makes
        this micro-batch's mean ordinary, but not beyond the number of the targets' elements.
        """
        elements = sum(each.numel() for each in tensors_in(self.targets)) * self.replicas
        to_shrink_mean = abs(total) / max(count, 1) / _ORDINARY_LOSS
        return max(extrapolated, min(to_shrink_mean, elements or math.inf))

    def prepare_backward(self, microbatch: int) -> bool:
        """Scales the gradients so far to the micro-batch's shift, if that is larger.

        Returns whether the pass can accumulate as it is. If not, it needs adjusted_backward().
        """
        shift = self.shifts.get(microbatch, 0)
        if shift > self.accumulated_shift:
            leaves, sums = self._leaves_and_sums()
            ratio = math.ldexp(1, self.accumulated_shift - shift)
            multiply([*sums, *(leaf.grad for leaf in leaves)], ratio)
            self._record_table_shifts(self.accumulated_shift)
            self.accumulated_shift = shift
        return shift == self.accumulated_shift and not self.under_autocast

    @contextmanager
    def adjusted_backward(self, microbatch: int) -> Iterator[None]:
        """Turns autocast off, and scales down what the pass adds if another pass was ahead."""
        shift = self.shifts.get(microbatch, 0)
        ratio = math.ldexp(1, shift - self.accumulated_shift)
        self._record_table_shifts(self.accumulated_shift)
        with autocast.turned_off(), ExitStack() as hooks:
            for leaf in self._leaves_and_sums()[0] if ratio != 1 else ():
                hooks.enter_context(leaf.register_hook(lambda g: None if g is None else g * ratio))
            yield
        self._record_table_shifts(shift)

    def separate_new_gradients(self) -> None:
        """Gives each leaf's first gradient memory of its own, since it will change in place.

        Autograd keeps a view as it is. After `x + a[None] + b[None]` on a single row, `a.grad` and
        `b.grad` are one piece of memory, which may also be on its way to the stage before.
        """
        if (leaves := self.without_gradient) is None:
            leaves = self._leaves_and_sums()[0]
        self.without_gradient = []
        for leaf in leaves:
            if (gradient := leaf.grad) is None:
                self.without_gradient.append(leaf)
            elif _shares_memory(local(gradient)):
                leaf.grad = gradient.clone()

    def table_factors(self, factor: float) -> list[float]:
        """For each of the tables' gradients, what `factor` is for those of the parameters."""
        self._record_table_shifts(self.accumulated_shift)
        return [math.ldexp(factor, shift - self.accumulated_shift) for shift in self.table_shifts]

    def _record_table_shifts(self, shift: int) -> None:
        self.table_shifts += [shift] * (len(self.table_gradients) - len(self.table_shifts))

    def _leaves_and_sums(self) -> tuple[list[Any], list[Tensor]]:
        parameters, sums = self.accumulators()
        return [*parameters, *(alias for _, alias in self.deferred)], sums


def _has_float16(output: Any) -> bool:
    return any(
        each.dtype is torch.float16 or autocast.is_float16(each.device)
        for each in tensors_in(output)
    )


def _shares_memory(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False
    # The tensor and the storage's Python object are two users.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2
