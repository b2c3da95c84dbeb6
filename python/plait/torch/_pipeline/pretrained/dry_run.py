"""Checks that a model can be split, by running its forward code once without any weights.

Every module with weights is replaced by one that returns fresh tensors and notes what it was given.
Autograd then tells which earlier results its arguments came from. A cut between two layers is sound
if each layer needs only the result of the one before it.
"""

import itertools
from collections.abc import MutableMapping, MutableSequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.torch._pipeline.backward import graph_below
from plait.torch._pipeline.batches import tensors_in
from plait.torch._pipeline.pretrained.loss import next_token_loss
from plait.torch._pipeline.pretrained.structure import (
    StandIn,
    Structure,
    find_layers,
    find_others,
    refusal,
    with_replacements,
)

_OUTPUT = "the output"


@dataclass
class _Record:
    calls: list[str] = field(default_factory=list)  # The modules' paths, in order.
    needs: dict[str, set[str]] = field(default_factory=dict)  # Whose results each one used.
    makers: dict[Tensor, str] = field(default_factory=dict)
    stores: list[str] = field(default_factory=list)  # Empty containers that a module may fill.

    def sources(self, value: Any) -> set[str]:
        """The modules whose results the value was computed from."""
        tensors = [each for each in tensors_in(value) if each.requires_grad]
        nodes = graph_below(torch.autograd.graph.get_gradient_edge(each).node for each in tensors)
        leaves: list[Any] = [getattr(node, "variable", None) for node in nodes]
        return {self.makers[leaf] for leaf in leaves if leaf in self.makers}


class _Spy(StandIn):
    def __init__(self, model: Any, path: str, record: _Record, returns_pair: bool) -> None:
        super().__init__(model.get_submodule(path))
        self._path, self._record, self._is_paired = path, record, returns_pair
        self._is_head = self._original is model.get_output_embeddings()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        record = self._record
        record.calls.append(self._path)
        record.needs[self._path] = record.sources([args, kwargs])
        for name, value in [*enumerate(args), *kwargs.items()]:
            if isinstance(value, (MutableMapping, MutableSequence)) and not value:
                record.stores.append(str(name))
        like = super().forward(*args, **kwargs)
        shape = (*like.shape[:2], self.weight.shape[0]) if self._is_head else like.shape
        results = [torch.randn(shape, dtype=like.dtype, requires_grad=True) for _ in range(2)]
        record.makers |= dict.fromkeys(results, self._path)
        return tuple(each.clone() for each in results) if self._is_paired else results[0].clone()


def find_structure(model: Any) -> Structure:
    """Raises ArgumentError with the reason unless the model can be cut between any two layers."""
    layers = find_layers(model)
    _check_config(model)
    others = find_others(model, layers)
    paths = [f"{layers}.{index}" for index in range(len(model.get_submodule(layers)))]
    errors = []
    for returns_pair in (False, True):
        record = _Record()
        spies = {p: _Spy(model, p, record, returns_pair and p in paths) for p in paths + others}
        try:
            loss, expected, logits = _run(with_replacements(model, spies))
            break
        except Exception as error:
            errors.append(error)
    else:
        reason = "its forward code does not run without the weights of other stages"
        raise refusal(model, f"{reason} ({type(errors[0]).__name__}: {errors[0]})") from errors[0]
    record.needs[_OUTPUT] = record.sources(logits)
    after = _check_record(model, record, paths)
    if not torch.allclose(loss, expected.to(loss.dtype), rtol=8 * torch.finfo(loss.dtype).eps):
        raise refusal(model, "its loss is not the cross entropy of the next token alone")
    before = tuple(path for path in others if path not in after)
    return Structure(layers, len(paths), before, after, returns_pair)


def _check_record(model: Any, record: _Record, layers: list[str]) -> tuple[str, ...]:
    """Returns the modules that ran after the layers."""
    if not layers or [path for path in record.calls if path in layers] != layers:
        raise refusal(model, "it does not run each of its layers once, in order")
    start, end = record.calls.index(layers[0]), record.calls.index(layers[-1]) + 1
    if between := [path for path in record.calls[start:end] if path not in layers]:
        raise refusal(model, f"it runs {between[0]} between its layers")
    after = tuple(dict.fromkeys(record.calls[end:]))
    if twice := set(after) & set(record.calls[:start]):
        raise refusal(model, f"it runs {min(twice)} both before and after its layers")
    if record.stores:
        raise refusal(model, f"its layers share state through their argument {record.stores[0]}")
    allowed = {path: {previous} for previous, path in itertools.pairwise(layers)}
    allowed |= {path: {layers[-1], *after} for path in (*after, _OUTPUT)}
    for path, sources in allowed.items():
        if distant := record.needs[path] - sources:
            raise refusal(model, f"{path} uses a value from {min(distant)}, past other layers")
    return after


def _check_config(model: Any) -> None:
    config = model.config
    if getattr(config, "is_causal", True) is False or config.is_encoder_decoder:
        raise refusal(model, "it is not a causal language model")
    if getattr(config, "output_router_logits", False):
        raise ArgumentError(
            "plait: the router's auxiliary loss needs all layers and the whole batch at once; "
            "pass output_router_logits=False to train without it"
        )


def _run(model: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the model's own loss, the one that a pipeline would compute, and the logits."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        ids = torch.tensor([[1, 0, 1]])
        output = model(input_ids=ids, labels=ids, use_cache=False, return_dict=True)
        total, count = next_token_loss(model, output.logits, ids)
    return output.loss, total / count, output.logits
