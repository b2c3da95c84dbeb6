"""Clips gradients by one norm, in which each element counts once over shards, copies and stages."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError, MismatchError
from plait.torch._pipeline import tables
from plait.torch._pipeline.copies import Tie
from plait.torch._pipeline.dtensors import local, multiply, place_gradient, shards
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._placeholder import dense


@torch.no_grad()
def clip(
    modules: nn.Module, groups: PipelineGroups, ties: Iterable[Tie], max_norm: Any, norm_type: Any
) -> Tensor | Exception:
    """Returns the norm. Or it returns a refusal that all ranks share, and changes nothing."""
    parameters = [p for p in dense(modules.parameters()) if p.grad is not None]
    repeats = {id(copy) for tie in ties for copy in tie.repeats}
    limit, order = float(max_norm), float(norm_type)
    own = [p for p in parameters if id(p) not in repeats]
    for parameter in parameters:
        place_gradient(parameter)
    part = _own_part(own, order, groups.copies) if order > 0 else 0.0
    settings = f"max_norm={limit}, norm_type={order}"

    def merge(answers: list[Any]) -> Any:
        parts, called, names = zip(*answers, strict=True)
        has_nan = any(map(math.isnan, parts))
        total = max(parts) if math.isinf(order) and not has_nan else sum(parts)
        return [total, *(sorted(set().union(*listed)) for listed in (called, names))]

    total, called, names = groups.combine([part, [settings], tables.to_clip(modules)], merge)
    if len(called) > 1:
        listed = "; ".join(called)
        return MismatchError(f"plait: ranks disagree on the arguments of clip_grad_norm_: {listed}")
    if not order > 0:
        return ArgumentError(f"plait: norm_type is {norm_type}, but must be above 0")
    if names and order != 2:
        return ArgumentError(f"plait: norm_type is {norm_type}, but tables have only a 2-norm")
    found = tables.find(modules, names)
    if names:
        if refusal := tables.refuse_missing(groups, found, names):
            return refusal
        total += tables.squared_norm(groups, found)
    norm = total if math.isinf(order) else total ** (1 / order)
    if not (factor := limit / (norm + 1e-6)) >= 1:
        multiply([parameter.grad for parameter in parameters], factor)
        for table in found:
            table._job._waiting.scale(table, factor)
    return torch.tensor(norm, dtype=torch.float64, device="cpu")


def _own_part(parameters: list[nn.Parameter], order: float, copies: int) -> float:
    """This rank's share of the sum of powers; for the infinity norm, its largest value."""
    by_shards: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        gradient = local(parameter.grad)
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if values.numel():
            by_shards.setdefault(shards(parameter), []).append(values)
    total = torch.zeros((), dtype=torch.float64, device="cpu")
    for count, gradients in by_shards.items():
        norm = nn.utils.get_total_norm(gradients, order).to("cpu", torch.float64)
        total = total.maximum(norm) if math.isinf(order) else total + norm**order * count / copies
    return total.item()
