"""One stage of a language model: the model's own forward code, with only some of its weights.

Each stage runs that code from the start, so masks and rotary embeddings come out as in the whole
model. The modules of earlier stages are stand-ins that compute nothing. The last of those returns
what the real layer returned in the previous stage, which replaces whatever was computed until then.
The stage leaves the code as soon as its own last layer has returned.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.torch._pipeline.pretrained.structure import StandIn, Structure, with_replacements

_PLAIN_KEYS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "labels")
# DataCollatorWithFlattening adds these on request. They describe one row of packed sequences.
_BOUNDS_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_BATCH_KEYS = (*_PLAIN_KEYS, "seq_idx", *_BOUNDS_KEYS)


def prepare_batch(batch: Any) -> Any:
    """Returns a batch that can be cut by rows, or else a list of micro-batches."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        return batch
    if any(batch.get(key) is not None for key in _BOUNDS_KEYS):
        return [{"input_ids": ids, **batch}]  # The first tensor gives the number of rows.
    positions = batch.get("position_ids")
    if isinstance(positions, Tensor) and positions.shape[:-1] == (1,):
        return {**batch, "position_ids": positions.expand(len(ids), -1)}
    return batch


def read_batch(batch: Any, keys: tuple[str, ...] = _BATCH_KEYS) -> dict[str, Tensor]:
    """Takes token ids, or a mapping of the model's arguments."""
    if not isinstance(batch, Mapping):
        batch = {"input_ids": batch}
    found = {key: value for key, value in batch.items() if value is not None}
    if unknown := [key for key in found if key not in keys]:
        raise ArgumentError(f"plait: the batch holds {unknown[0]!r}, but may only hold {keys}")
    ids = found.get("input_ids")
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
        what = f"{ids.dtype} of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids)
        raise ArgumentError(
            f"plait: input_ids must be an integer tensor of shape (rows, tokens), not {what}"
        )
    for key, value in found.items():
        if key in _BOUNDS_KEYS:
            continue
        if not isinstance(value, Tensor) or (value.dim() == 2 and value.shape[1] != ids.shape[1]):
            raise ArgumentError(f"plait: {key} must be a tensor with as many tokens as input_ids")
    return found


class _StageEnded(BaseException):
    """Leaves the model's forward code. Its argument is the result of the stage's last layer."""


class _Exit(StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise _StageEnded(self._original(*args, **kwargs))


class _Entry(StandIn):
    _received: Any = None

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._received


class ModelStage(nn.Module):
    """Its submodules and weights have the names that they have in the whole model.

    Attributes:
        layer_numbers: Which of the model's layers it holds.
    """

    _view: nn.Module
    _entry: _Entry | None

    def __init__(self, model: Any, structure: Structure, layers: range, is_last: bool) -> None:
        super().__init__()
        self.layer_numbers = layers
        self._is_last = is_last
        self._layers_path = structure.layers
        own = set(stage_parts(structure, layers, is_last))
        pairs = set(map(structure.layer, range(structure.count if structure.returns_pair else 0)))
        stand_ins: dict[str, nn.Module] = {
            path: StandIn(model.get_submodule(path), path in pairs)
            for path in structure.parts
            if path not in own
        }
        entry = None
        if layers.start > 0:
            path = structure.layer(layers.start - 1)
            entry = stand_ins[path] = _Entry(model.get_submodule(path))
        view = with_replacements(model, stand_ins)
        self._modules = view._modules
        self.__dict__.update(_view=view, _entry=entry)  # Not as further submodules.
        # Transformers has renamed this argument.
        has_new_name = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if has_new_name else "past_key_values"

    @property
    def layers(self) -> list[nn.Module]:
        """The layers that it holds."""
        every: Any = self.get_submodule(self._layers_path)
        return [every[number] for number in self.layer_numbers]

    def forward(self, batch: Any, hidden: Any = None, cache: Any = None, **options: Any) -> Any:
        """Returns the batch and the hidden states; in the last stage, the logits and the labels."""
        if self._entry is None and cache is None:
            batch = read_batch(batch)
        arguments = {key: value for key, value in batch.items() if key != "labels"}
        arguments |= {self._cache_argument: cache, "use_cache": cache is not None, **options}
        self._view.training = self.training
        if self._entry is not None:
            self._entry._received = hidden
        try:
            if self._is_last:
                return self._view(**arguments, return_dict=True).logits, batch.get("labels")
            return batch, self._run_to_last_layer(arguments)
        finally:
            if self._entry is not None:
                self._entry._received = None

    def _run_to_last_layer(self, arguments: dict[str, Any]) -> Any:
        """The exit is in place only meanwhile, so that it changes no weight's name."""
        layers: Any = self.get_submodule(self._layers_path)
        number = self.layer_numbers[-1]
        last = layers[number]
        layers[number] = _Exit(last)
        try:
            self._view(**arguments)
        except _StageEnded as end:
            return end.args[0]
        finally:
            layers[number] = last
        raise ArgumentError(f"plait: the model did not run its layer {number}")


def stage_parts(structure: Structure, layers: range, is_last: bool) -> list[str]:
    """The paths of the modules with weights that a stage holds."""
    return [
        *(structure.before if layers.start == 0 else ()),
        *map(structure.layer, layers),
        *(structure.after if is_last else ()),
    ]
