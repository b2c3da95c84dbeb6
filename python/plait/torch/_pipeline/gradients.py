"""What happens to a rank's gradients around a step: their final scale, and sums over ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.torch._pipeline.copies import Tie, copy_from_first, sum_gradients
from plait.torch._pipeline.dtensors import is_dtensor, multiply, place_gradient
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.walks import parameters_in
from plait.torch._placeholder import dense

if TYPE_CHECKING:
    from plait.torch._pipeline.sharding.fsdp import Fsdp


class Gradients:
    """Keeps a step's gradients apart from earlier ones until commit(), so they can be undone."""

    def __init__(
        self,
        modules: nn.Module,
        groups: PipelineGroups,
        tied: Mapping[str, Sequence[nn.Parameter]],
        holders: Mapping[str, list[int]],
        fsdp: Fsdp | None,
    ) -> None:
        """`holders` has the positions of the ranks that hold each tied weight."""
        self._modules = modules
        self._groups = groups
        self._fsdp = fsdp
        self._earlier: list[tuple[nn.Parameter, Tensor | None]] = []
        self._has_dtensors = any(map(is_dtensor, modules.parameters()))
        if groups.replicas is not None:
            replicated = self._outside_fsdp(dense(modules.parameters()))
            copy_from_first(groups.replicas, [*replicated, *modules.buffers()])
        # All ranks form these groups in the same order, so that they cannot deadlock.
        self.ties = [
            Tie(tied[name], groups.subgroup(holders[name], f"tied weight {index}"))
            for index, name in enumerate(sorted(holders))
            if name in tied and len(holders[name]) * len(tied[name]) > 1
        ]

    def begin_step(self, modules: list[nn.Module]) -> None:
        if self._fsdp is not None:
            self._fsdp.release()  # A forward call of the program's own may have left them gathered.
        self._earlier = [(p, p.grad) for p in parameters_in(modules) if p.requires_grad]
        for parameter, _ in self._earlier:
            parameter.grad = None

    def accumulators(self) -> tuple[list[nn.Parameter], list[Tensor]]:
        """The parameters that the passes use, and sums of their gradients that FSDP has taken."""
        if self._fsdp is None:
            return [parameter for parameter, _ in self._earlier], []
        gathered = [p for p in dense(self._modules.parameters()) if p.requires_grad]
        return gathered, self._fsdp.separate_sums()

    def discard(self) -> None:
        """Brings back the gradients from before the step."""
        for parameter, earlier in self._earlier:
            parameter.grad = earlier
        self._earlier = []

    @torch.no_grad()
    def commit(self, factor: float) -> None:
        """Scales the step's gradients, sums them over ranks, and adds them to the earlier ones."""
        parameters = self._outside_fsdp([parameter for parameter, _ in self._earlier])
        if factor != 1:
            if not self._has_dtensors and any(map(is_dtensor, parameters)):
                raise ArgumentError("plait: shard a stage before you make its Pipeline, not after")
            multiply([parameter.grad for parameter in parameters], factor)
        if self._has_dtensors:
            for parameter in parameters:
                place_gradient(parameter)
        if self._groups.replicas is not None and parameters:
            sum_gradients(self._groups.replicas, parameters)
        if self._fsdp is not None:
            self._fsdp.reduce(factor)
        for tie in self.ties:
            tie.sum_gradients()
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

    def _outside_fsdp(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        if self._fsdp is None:
            return parameters
        managed = {id(parameter) for parameter in self._fsdp.parameters()}
        return [parameter for parameter in parameters if id(parameter) not in managed]
