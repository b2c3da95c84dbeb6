"""Sums and broadcasts among the ranks that hold copies of a tensor: replicas, and tied weights."""

import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from plait import _core
from plait._arrays import waited
from plait.torch._pipeline import autocast
from plait.torch._pipeline.agreement import gather
from plait.torch._pipeline.dtensors import describe_part, from_local, local, part_of, whole


def copy_from_first(group: _core.Group, tensors: Iterable[Tensor]) -> None:
    for tensor in (local(each).detach() for each in tensors):
        staged = tensor.cpu()
        group.broadcast(staged, 0)
        if staged is not tensor:
            tensor.copy_(staged)


def _exchange_flat(tensors: Iterable[Tensor], exchange: Callable[[Tensor], object]) -> None:
    """Calls `exchange` on one flat CPU tensor for each type, and writes the results back."""
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.dtype, []).append(tensor)
    for alike in by_type.values():
        with autocast.turned_off():
            flat = torch.cat([tensor.reshape(-1).cpu() for tensor in alike])
        exchange(flat)
        parts = flat.split([tensor.numel() for tensor in alike])  # type: ignore[no-untyped-call]
        for tensor, part in zip(alike, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


@torch.no_grad()
def share_buffers(group: _core.Group, modules: nn.Module) -> None:
    """Gives all ranks the first one's buffers, except caches whose shapes differ among them."""
    buffers = {
        f"{name} {each.dtype} {local(each).shape}": local(each)
        for name, each in modules.named_buffers()
        if each.layout is torch.strided and 0 not in each.stride()  # Others cannot be written.
    }
    checksum = zlib.crc32(str(list(buffers)).encode())
    bounds = np.array([checksum, -checksum], np.int64)
    group.all_reduce(bounds, op="max")
    if bounds.sum() != 0:
        common = set(buffers).intersection(*gather(group, list(buffers)))
        buffers = {key: buffers[key] for key in sorted(common)}
    _exchange_flat(buffers.values(), lambda flat: group.broadcast(flat, 0))


def _sum(
    group: _core.Group, gradients: Sequence[Tensor | None], zeros: Callable[[int], Tensor]
) -> list[Tensor | None]:
    """One all-reduce for each type. A gradient stays None only if it is None on every rank."""
    kinds = np.array([0 if each is None else 2 - each.is_sparse for each in gradients], np.int8)
    group.all_reduce(kinds, op="max")  # 0 is none, 1 sparse and 2 dense.
    sums = {
        index: zeros(index) if own is None else own.to_dense()
        for index, own in enumerate(gradients)
        if kinds[index]
    }
    _exchange_flat(sums.values(), group.all_reduce)
    return [sums[i].to_sparse(1) if kind == 1 else sums.get(i) for i, kind in enumerate(kinds)]


def sum_gradients(group: _core.Group, parameters: Sequence[nn.Parameter]) -> None:
    own = [local(parameter.grad) for parameter in parameters]
    sums = _sum(group, own, lambda index: torch.zeros_like(local(parameters[index])))
    for parameter, total in zip(parameters, sums, strict=True):
        parameter.grad = None if total is None else from_local(total, parameter)


class Tie:
    """This rank's copies of a tied weight. It has several if sharding has separated them."""

    def __init__(self, copies: Sequence[nn.Parameter], group: _core.Group) -> None:
        """`group` has the ranks that hold the weight. All start from the first copy's value."""
        self.copies = copies
        self._group = group
        parts = gather(group, [describe_part(copy) for copy in copies])
        # Copies that are cut in the same way exchange their own parts. Others must be gathered.
        self._are_alike = len({part for listed in parts for part in listed}) == 1
        with torch.no_grad():
            value = self._read(copies[0])
            copy_from_first(group, [value])
            for copy in copies:
                local(copy).copy_(self._part(value, copy))

    @property
    def repeats(self) -> Sequence[nn.Parameter]:
        """The copies that a norm must leave out."""
        return self.copies[self._group.rank == 0 :]

    def sum_gradients(self) -> None:
        first = self.copies[0]
        if not first.requires_grad:
            return
        found = [self._read(copy.grad) for copy in self.copies if copy.grad is not None]
        own = sum(found[1:], found[0]) if found else None
        shape = local(first).shape if self._are_alike else first.shape
        (total,) = _sum(self._group, [own], lambda _: local(first).new_zeros(shape))
        if total is not None:
            for copy in self.copies:
                part = self._part(total, copy).to(local(copy).device, copy=copy is not first)
                copy.grad = from_local(part, copy)

    def _read(self, tensor: Tensor) -> Tensor:
        return local(tensor) if self._are_alike else waited(whole(tensor))  # type: ignore[no-any-return]

    def _part(self, value: Tensor, copy: nn.Parameter) -> Tensor:
        return value if self._are_alike else part_of(value, copy)
