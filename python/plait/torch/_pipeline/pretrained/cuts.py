"""Chooses the layer with which each stage starts."""

import itertools
from typing import Any

from plait._checks import as_integer
from plait._errors import ArgumentError
from plait.torch._pipeline.pretrained.structure import Structure, refusal
from plait.torch._pipeline.split import best_cuts


def choose_cuts(model: Any, structure: Structure, stages: int, given: Any) -> list[int]:
    """The first layer of each stage but the first. The last stage may have only the head."""
    count = structure.count
    if count < stages:
        raise refusal(model, f"it has {count} layers, which is fewer than the {stages} stages")
    if given is None:
        costs = [_cost(model, structure.layer(index)) for index in range(count)]
        return best_cuts([*costs, sum(_cost(model, p) for p in structure.after)], stages)[1:-1]
    cuts = [as_integer("a cut", cut) for cut in given] if isinstance(given, (list, tuple)) else None
    if (
        cuts is None
        or len(cuts) != stages - 1
        or any(a >= b for a, b in itertools.pairwise([0, *cuts, count + 1]))
    ):
        raise ArgumentError(
            f"plait: cuts is {given!r}, but {stages} stages need a list of {stages - 1} rising "
            f"layer numbers from 1 to {count}"
        )
    return cuts


def _cost(model: Any, path: str) -> float:
    """How many weights a token is multiplied by. Of a stack of experts it meets only a few."""
    names = ("num_experts_per_tok", "num_experts_per_token")
    chosen = next((getattr(model.config, n) for n in names if hasattr(model.config, n)), None)
    return sum(
        weight.numel() * chosen / len(weight)
        if isinstance(chosen, int) and weight.dim() == 3 and "experts" in name
        else weight.numel()
        for name, weight in model.get_submodule(path).named_parameters()
    )
