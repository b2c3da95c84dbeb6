"""Sums gradients in the order of the plan's tree: within a rank, and then across ranks.

Across ranks, each rank owns a slice of the elements. It receives that slice of every subtree's sum,
finishes the tree, and sends the result to all. A rank with one subtree so moves as many bytes as
in an all_reduce. Plait's all_reduce adds in rank order, which is the tree's only for two terms. So
where the ranks hold one level of the tree, pairs of them can all_reduce in place, level by level.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from plait import _context, _core
from plait._tensors import arranged, memory_order
from plait.torch._elastic.plan import Plan, fold

# A sum over some shards, by the parameter's index. It lacks the parameters that they did not use.
# Complex gradients are pairs of reals, since a complex addition in PyTorch can lose a zero's sign.
Partial = dict[int, Tensor]

_ALIGNMENT = 16  # Elements. Each gradient starts on a cache line, like a tensor of its own.


def take_gradients(parameters: Sequence[Tensor]) -> Partial:
    """Moves every `.grad` into the result."""
    taken = {}
    for index, parameter in enumerate(parameters):
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            if gradient.layout is not torch.strided:
                gradient = gradient.to(_wide(gradient.dtype)).to_dense()
            taken[index] = _as_real(gradient.resolve_conj())
    return taken


def add_partials(left: Partial, right: Partial) -> Partial:
    """Consumes both. Nothing is added in place, because autograd's results may share memory."""
    while right:
        index, term = right.popitem()
        left[index] = left[index].to(_wide(term.dtype)) + term if index in left else term
    return left


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which gradients of `dtype` are summed."""
    if dtype.is_complex:
        return torch.complex128 if dtype is torch.complex128 else torch.complex64
    return torch.float64 if dtype is torch.float64 else torch.float32


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class _Bucket:
    """The sums of one type, side by side in host memory.

    Attributes:
        sums: Each parameter's part of `flat`, laid out like the parameter.
    """

    def __init__(
        self, parameters: dict[int, Tensor], dtype: torch.dtype, earlier: "_Bucket | None"
    ) -> None:
        lengths = [_as_real(parameter.detach()).numel() for parameter in parameters.values()]
        padded = [-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths]
        self._on_gpu = any(parameter.is_cuda for parameter in parameters.values())
        self._memory: Tensor
        if earlier is not None and len(earlier._memory) >= sum(padded):
            self._memory = earlier._memory
        else:
            self._memory = self._allocate(sum(padded), dtype).zero_()
        self._inbox = torch.empty(0, dtype=dtype, device="cpu")
        self.flat = self._memory[: sum(padded)]
        self.sums = {}
        parts = zip(parameters.items(), self.flat.split(padded), lengths, strict=True)  # type: ignore[no-untyped-call]
        for (index, parameter), part, length in parts:
            part = part[:length]
            if parameter.is_complex():
                part = torch.view_as_complex(part.view(-1, 2))
            self.sums[index] = arranged(part, parameter.shape, memory_order(parameter))

    def _allocate(self, length: int, dtype: torch.dtype) -> Tensor:
        context = _context._open
        if self._on_gpu or context is None:
            return torch.empty(length, dtype=dtype, device="cpu", pin_memory=self._on_gpu)
        shared: Tensor = context.empty(length, dtype)
        return shared

    def fill(self, partial: Partial) -> None:
        """Moves this bucket's gradients out of `partial`."""
        for index, part in self.sums.items():
            if index in partial:
                _as_real(part).copy_(partial.pop(index))
            else:
                _as_real(part).fill_(-0.0)  # Adding it changes no value. 0.0 would change -0.0.

    def reduce_in_pairs(self, pairs: list[_core.Group], partial: Partial, timeout: float) -> None:
        self.fill(partial)
        for pair in pairs:
            pair.all_reduce(self.flat, timeout=timeout)

    def reduce_in_slices(
        self, group: _core.Group, plan: Plan, partials: list[Partial], timeout: float
    ) -> None:
        slices = list(self.flat.tensor_split(group.size))
        mine, nothing = slices[group.rank], self.flat[:0]
        nodes = [node for subtrees in plan.subtrees for node in subtrees]
        if self._inbox.shape != (len(nodes), len(mine)):
            self._inbox = self.flat.new_empty(len(nodes), len(mine))
        terms = dict(zip(nodes, self._inbox, strict=True))
        for turn in range(max(map(len, plan.subtrees))):
            outputs = [terms[held[turn]] if turn < len(held) else nothing for held in plan.subtrees]
            inputs = [nothing] * group.size
            if turn < len(partials):
                self.fill(partials[turn])
                inputs = list(slices)
            if turn == len(partials) - 1:  # No later turn overwrites it, so it needs no copy.
                terms[plan.subtrees[group.rank][turn]] = mine
                outputs[group.rank] = inputs[group.rank] = nothing
            group.all_to_all(outputs, inputs, timeout=timeout)
        _finish_tree(plan.root, terms, mine)
        group.all_gather(slices, mine, timeout=timeout)


def _finish_tree(root: range, terms: dict[range, Tensor], total: Tensor) -> None:
    additions_left = len(terms) - 1

    def add(left: Tensor, right: Tensor) -> Tensor:
        nonlocal additions_left
        additions_left -= 1
        return torch.add(left, right, out=left if additions_left else total)

    if fold(root, terms.__getitem__, add, terms) is not total:
        total.copy_(terms[root])


class GradientSum:
    """Turns the ranks' partial sums into every parameter's `.grad`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._used: list[int] = []
        self._buckets: dict[torch.dtype, _Bucket] = {}

    def release(self) -> None:
        """Call it after a failed collective, whose memory is no longer shared with the peers."""
        self._used, self._buckets = [], {}

    def reduce(
        self,
        group: _core.Group | None,
        pairs: list[_core.Group],
        plan: Plan,
        partials: list[Partial],
        used: list[int],
        timeout: float,
    ) -> Partial:
        """The whole sum of each `used` parameter. Consumes the sums of this rank's subtrees."""
        if group is None or group.size == 1:
            return {index: self._copy(index, partials[0].pop(index)) for index in used}
        if used != self._used:
            self._arrange(used)
        sums: Partial = {}
        for bucket in self._buckets.values():
            if pairs:
                bucket.reduce_in_pairs(pairs, partials[0], timeout)
            else:
                bucket.reduce_in_slices(group, plan, partials, timeout)
            sums |= bucket.sums
        return sums

    def assign(self, sums: Partial, divisor: float) -> None:
        while sums:
            index, total = sums.popitem()
            parameter = self._parameters[index]
            total = total.to(parameter.device).detach()
            if divisor != 1:
                _as_real(total).div_(divisor)
            parameter.grad = total.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)

    def _copy(self, index: int, gradient: Tensor) -> Tensor:
        parameter = self._parameters[index]
        flat = parameter.new_empty(parameter.numel(), dtype=_wide(parameter.dtype))
        total = arranged(flat, parameter.shape, memory_order(parameter))
        _as_real(total).copy_(gradient)
        return total

    def _arrange(self, used: list[int]) -> None:
        by_type: dict[torch.dtype, dict[int, Tensor]] = {}
        for index in used:
            parameter = self._parameters[index]
            by_type.setdefault(_wide(parameter.dtype).to_real(), {})[index] = parameter
        self._buckets = {
            dtype: _Bucket(parameters, dtype, self._buckets.get(dtype))
            for dtype, parameters in by_type.items()
        }
        self._used = used
