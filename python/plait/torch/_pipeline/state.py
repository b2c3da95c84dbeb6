"""Gives the stages' tensors, and their optimiser state, names that are unique over all ranks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from plait import _core
from plait._errors import ArgumentError
from plait.torch._pipeline.agreement import gather

_WRAPPERS = ("_checkpoint_wrapped_module.", "_orig_mod.")


class State:
    """Stages that keep the model's names for their layers have state dicts that merge into its own.

    If two stages use one name for different tensors, every name gets its stage as a prefix.
    """

    def __init__(
        self,
        stages: Mapping[int, nn.Module],
        loss: nn.Module | None,
        tied: Mapping[str, Sequence[nn.Parameter]],
        group: _core.Group,
    ) -> None:
        ties = {id(copy): name for name, copies in tied.items() for copy in copies}
        own = [
            [index, _without_wrappers(name), ties.get(id(tensor)) or f"{group.rank} {id(tensor)}"]
            for index, module in stages.items()
            for name, tensor in _saved_tensors(module)
        ]
        entries = [entry for listed in gather(group, own) for entry in listed]
        distinct = {(name, identity) for _, name, identity in entries}
        collide = any(count > 1 for count in Counter(name for name, _ in distinct).values())
        # With the total in it, a checkpoint of other stages is refused, and never loaded wrongly.
        total = len(stages) * group.size
        prefixes = [f"stage_{index}_of_{total}." if collide else "" for index in range(total)]
        self._parts = [(prefixes[index], module) for index, module in stages.items()]
        if loss is not None:
            self._parts.append(("loss_fn.", loss))
        earliest: dict[str, str] = {}
        self._tied_names: dict[str, str] = {}  # From each copy's name to the earliest copy's.
        for index, name, identity in sorted(entries, key=lambda entry: entry[0]):
            if identity in tied:
                key = prefixes[index] + name
                self._tied_names[key] = earliest.setdefault(identity, key)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for parameter, (name, *_) in self._names_by_parameter().items():
            yield self._tied_names.get(name, name), parameter

    def of_modules(self) -> dict[str, Any]:
        return {
            prefix + _without_wrappers(name): value
            for prefix, module in self._parts
            for name, value in module.state_dict().items()
        }

    def load_modules(self, state: Mapping[str, Any]) -> None:
        keys = [
            {name: prefix + _without_wrappers(name) for name in module.state_dict()}
            for prefix, module in self._parts
        ]
        _require(state, [key for each in keys for key in each.values()])
        for (_, module), own in zip(self._parts, keys, strict=True):
            module.load_state_dict({name: state[key] for name, key in own.items()})

    def of_optimizer(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import _init_optim_state

        _init_optim_state(optimizer)  # A checkpoint is loaded into tensors that exist already.
        return {
            name: {"state": dict(optimizer.state.get(parameter, {})), "group": _options(group)}
            for group in optimizer.param_groups
            for parameter, names in self._named(group["params"])
            for name in names
        }

    def load_optimizer(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        groups = []
        states: list[Any] = []
        for group in optimizer.param_groups:
            names = [names[0] for _, names in self._named(group["params"])]
            _require(state, names)
            options = state[names[0]]["group"] if names else _options(group)
            groups.append({**options, "params": list(range(len(states), len(states) + len(names)))})
            states += [state[name].get("state") for name in names]
        kept = {index: each for index, each in enumerate(states) if each}
        optimizer.load_state_dict({"state": kept, "param_groups": groups})

    def _named(self, parameters: list[nn.Parameter]) -> list[tuple[nn.Parameter, list[str]]]:
        """A tied weight has all its names, since other stages may hold it under any of them."""
        names = self._names_by_parameter()
        if any(parameter not in names for parameter in parameters):
            raise ArgumentError(
                "plait: the optimiser has a parameter that is in none of the stages"
            )
        return [(parameter, names[parameter]) for parameter in parameters]

    def _names_by_parameter(self) -> dict[nn.Parameter, list[str]]:
        names: dict[nn.Parameter, list[str]] = {}
        for prefix, module in self._parts:
            for name, parameter in module.named_parameters(remove_duplicate=False):
                names.setdefault(parameter, []).append(prefix + _without_wrappers(name))
        return names


def _saved_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of state_dict(), which may be slow or warn."""
    for path, part in module.named_modules(remove_duplicate=False):
        tensors = {**dict(part.named_parameters(recurse=False)), **part._buffers}
        for name, tensor in tensors.items():
            if tensor is not None and name not in part._non_persistent_buffers_set:
                yield f"{path}.{name}".removeprefix("."), tensor


def _without_wrappers(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _require(state: Mapping[str, Any], keys: list[str]) -> None:
    if missing := [key for key in keys if key not in state]:
        raise ArgumentError(
            f"plait: the state lacks {len(missing)} of this rank's entries, such as {missing[0]!r}"
        )
