"""What happens to a rank's gradients around a step: scaling, sums over ranks, and clipping."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from plait import _core
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._placeholder import dense


def copy_from_first(group: _core.Group, tensors: Iterable[Tensor]) -> None:
    for tensor in map(Tensor.detach, tensors):
        staged = tensor.cpu()
        group.broadcast(staged, 0)
        if staged is not tensor:
            tensor.copy_(staged)


def _sum_over(group: _core.Group, parameters: Sequence[nn.Parameter]) -> None:
    """One all-reduce for each type. A gradient stays None only if it is None on every rank."""
    kinds = np.array([0 if p.grad is None else 2 - p.grad.is_sparse for p in parameters], np.int8)
    group.all_reduce(kinds, op="max")  # 0 is none, 1 sparse and 2 dense.
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for parameter, kind in zip(parameters, kinds, strict=True):
        if kind:
            own = parameter.grad
            parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
            by_type.setdefault(parameter.grad.dtype, []).append(parameter.grad)
    for gradients in by_type.values():
        flat = torch.cat([gradient.reshape(-1).cpu() for gradient in gradients])
        group.all_reduce(flat)
        parts = flat.split([gradient.numel() for gradient in gradients])  # type: ignore[no-untyped-call]
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))
    for parameter, kind in zip(parameters, kinds, strict=True):
        if kind == 1 and parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(1)


class Gradients:
    """Keeps a step's gradients apart from earlier ones until commit(), so they can be undone."""

    def __init__(
        self,
        modules: nn.Module,
        groups: PipelineGroups,
        tied: Mapping[str, nn.Parameter],
        holders: Mapping[str, list[int]],
    ) -> None:
        """`holders` has the positions of the ranks that hold each tied weight."""
        self._modules = modules
        self._groups = groups
        self._earlier: list[tuple[nn.Parameter, Tensor | None]] = []
        # All ranks form these groups in the same order, so that they cannot deadlock.
        self._ties = [
            (tied[name], groups.subgroup(holders[name], f"tied weight {index}"))
            for index, name in enumerate(sorted(holders))
            if name in tied and len(holders[name]) > 1
        ]
        if groups.replicas is not None:
            copy_from_first(groups.replicas, [*dense(modules.parameters()), *modules.buffers()])
        for parameter, group in self._ties:
            copy_from_first(group, [parameter])

    def begin_step(self) -> None:
        self._earlier = [(p, p.grad) for p in dense(self._modules.parameters()) if p.requires_grad]
        for parameter, _ in self._earlier:
            parameter.grad = None

    def discard(self) -> None:
        """Brings back the gradients from before the step."""
        for parameter, earlier in self._earlier:
            parameter.grad = earlier
        self._earlier = []

    @torch.no_grad()
    def commit(self, factor: float) -> None:
        """Scales the step's gradients, sums them over ranks, and adds them to the earlier ones."""
        parameters = [parameter for parameter, _ in self._earlier]
        if factor != 1 and (fresh := [p.grad for p in parameters if p.grad is not None]):
            torch._foreach_mul_(fresh, factor)
        if self._groups.replicas is not None:
            _sum_over(self._groups.replicas, parameters)
        for parameter, group in self._ties:
            if parameter.requires_grad:
                _sum_over(group, [parameter])
        for parameter, earlier in self._earlier:
            if earlier is None:
                continue
            if parameter.grad is None:
                parameter.grad = earlier
            elif earlier.is_sparse and not parameter.grad.is_sparse:
                parameter.grad.add_(earlier)
            else:
                parameter.grad = earlier.add_(parameter.grad)
        self._earlier = []

    @torch.no_grad()
    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        parameters = [p for p in dense(self._modules.parameters()) if p.grad is not None]
        counted_elsewhere = {id(parameter) for parameter, group in self._ties if group.rank > 0}
        own = [p.grad for p in parameters if p.grad is not None and id(p) not in counted_elsewhere]
        values = [each.coalesce().values() if each.is_sparse else each for each in own]
        norm = nn.utils.get_total_norm(values, norm_type).to("cpu", torch.float64)
        if math.isinf(norm_type):
            self._groups.stages.all_reduce(norm, op="max")
        else:
            norm = norm**norm_type
            self._groups.stages.all_reduce(norm)
            norm = norm ** (1 / norm_type)
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm
