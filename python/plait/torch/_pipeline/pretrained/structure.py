"""Finds a model's layers and the modules around them, and makes copies with some replaced."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError


@dataclass(frozen=True)
class Structure:
    """Paths of submodules. Those without weights are in no list, and run in every stage.

    Attributes:
        layers: The ModuleList that is cut.
        count: Its length.
        before: What the first stage holds besides layers, such as the embedding.
        after: What the last stage holds besides layers, such as the head.
        returns_pair: A layer returns the hidden states and one more value for the next layer.
    """

    layers: str
    count: int
    before: tuple[str, ...]
    after: tuple[str, ...]
    returns_pair: bool

    def layer(self, index: int) -> str:
        return f"{self.layers}.{index}"

    @property
    def parts(self) -> list[str]:
        return [*self.before, *map(self.layer, range(self.count)), *self.after]


def refusal(model: Any, reason: str) -> ArgumentError:
    return ArgumentError(f"plait: {type(model).__name__} cannot be split into stages: {reason}")


def find_layers(model: Any) -> str:
    """The path of the list of layers that the model's plan names."""
    plan = model.config.base_model_pp_plan
    if not plan and model.config.get_text_config() is not model.config:
        raise refusal(model, "it is composite; save its language model alone, and open that")
    if not plan:
        raise refusal(model, f"its {type(model.config).__name__} has no base_model_pp_plan")
    base = model.base_model
    lists = [name for name in plan if isinstance(getattr(base, name, None), nn.ModuleList)]
    if len(lists) != 1 or base is model:
        raise refusal(
            model, f"its base_model_pp_plan, {list(plan)}, names no single list of layers"
        )
    return f"{model.base_model_prefix}.{lists[0]}"


def find_others(model: Any, layers: str) -> list[str]:
    """The paths of the modules with weights beside the layers."""
    prefix = model.base_model_prefix
    paths = [name for name, _ in model.named_children() if name != prefix]
    paths += [f"{prefix}.{name}" for name, _ in model.base_model.named_children()]
    paths = [path for path in paths if path != layers and model.get_submodule(path).state_dict()]
    inside = tuple(f"{path}." for path in (*paths, layers))
    if loose := [name for name in model.state_dict() if not name.startswith(inside)]:
        raise refusal(model, f"its weight {loose[0]} belongs to no layer or other submodule")
    return paths


def with_replacements(module: nn.Module, replacements: Mapping[str, nn.Module]) -> nn.Module:
    """A copy in which the submodules at some paths are replaced. It shares all the others."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, child in module._modules.items():
        inner = {
            path.removeprefix(f"{name}."): new
            for path, new in replacements.items()
            if path.startswith(f"{name}.")
        }
        if name in replacements:
            twin._modules[name] = replacements[name]
        elif inner and child is not None:
            twin._modules[name] = with_replacements(child, inner)
    return twin


class StandIn(nn.Module):
    """Takes the place of a module, without its weights. Its attributes can still be read.

    It passes the hidden states on unchanged, and turns token ids into zeros.
    """

    def __init__(self, original: nn.Module, returns_pair: bool = False) -> None:
        super().__init__()
        self.__dict__["_original"] = original  # Not as a submodule.
        self._returns_pair = returns_pair

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self._original, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        value = next((each for each in tensors if each.is_floating_point()), tensors[0])
        if not value.is_floating_point():
            table = self.weight
            value = torch.zeros(
                *value.shape, table.shape[1], dtype=table.dtype, device=value.device
            )
        return (value, None) if self._returns_pair else value
