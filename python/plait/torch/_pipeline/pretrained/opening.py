"""Turns a checkpoint into one rank's stages. Nothing here waits for another rank."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.utils import CONFIG_NAME

from plait._checks import positive
from plait._errors import ArgumentError
from plait.torch._pipeline.pretrained.cuts import choose_cuts
from plait.torch._pipeline.pretrained.dry_run import find_structure
from plait.torch._pipeline.pretrained.loading import aliases, load_parts
from plait.torch._pipeline.pretrained.lora import Adapter
from plait.torch._pipeline.pretrained.model_stage import ModelStage, stage_parts
from plait.torch._pipeline.pretrained.skeleton import build_skeleton
from plait.torch._pipeline.pretrained.source import HUB_ARGUMENTS, find_file
from plait.torch._pipeline.pretrained.vocabulary import resize_vocabulary


@dataclass
class Opened:
    """One rank's share of a model.

    Attributes:
        model: The whole model. The weights of other ranks are on the meta device.
        parts: The paths of the modules that this rank holds.
        ties: The names of each weight that has several, the one that checkpoints use first.
        names: Those of all weights and saved buffers, as they were when the model was opened.
    """

    model: Any
    adapter: Adapter | None
    cuts: list[int]
    stages: list[nn.Module]
    parts: list[str]
    ties: list[list[str]]
    names: set[str]

    def tied_parameters(self) -> dict[str, list[nn.Parameter]]:
        """This rank's copies of each weight that has other copies. Sharding may have made those."""
        prefixes = tuple(f"{path}." for path in self.parts)
        tied = {}
        for names in self.ties:
            own = [self.model.get_parameter(name) for name in names if name.startswith(prefixes)]
            copies = list(dict.fromkeys(own))
            if len(copies) > 1 or 0 < len(own) < len(names):
                tied[names[0]] = copies
        return tied


def open_stages(
    name: Any,
    own: Sequence[int],
    stages: int,
    *,
    cuts: Any = None,
    dtype: Any = None,
    device: Any = None,
    peft_config: Any = None,
    resize_token_embeddings: Any = None,
    **options: Any,
) -> Opened:
    """Loads the stages `own` of `stages`."""
    if not isinstance(name, (str, os.PathLike)):
        raise ArgumentError(f"plait: give a model's name or folder, not a {type(name).__name__}")
    device = torch.get_default_device() if device is None else torch.device(device)
    hub = {key: options.pop(key) for key in HUB_ARGUMENTS if key in options}
    dtype = options.pop("torch_dtype", None) if dtype is None else dtype
    with torch.device("cpu"):
        base, hub, adapter = _find_base(os.fspath(name), hub, peft_config)
        model, weights = build_skeleton(base, hub, dtype, options)
        structure = find_structure(model)
        cuts = choose_cuts(model, structure, stages, cuts)
        layers = [range(a, b) for a, b in itertools.pairwise([0, *cuts, structure.count])]
        parts = [p for i in own for p in stage_parts(structure, layers[i], i == stages - 1)]
        load_parts(model, weights, parts, device)
        if resize_token_embeddings is not None:
            resize_vocabulary(model, positive("resize_token_embeddings", resize_token_embeddings))
        if adapter is not None:
            adapter.holds_embeddings = resize_token_embeddings is not None
            adapter.attach(model, hub.get("revision"))

    ties = _find_ties(model)
    for path in structure.parts:
        if path not in parts:
            model.get_submodule(path).to("meta")  # Frees PEFT's copies of tied weights.
    model.train()
    modules: list[nn.Module] = [
        ModelStage(model, structure, layers[index], index == stages - 1).to(device) for index in own
    ]
    return Opened(model, adapter, cuts, modules, parts, ties, set(model.state_dict()))


def _find_base(
    name: str, hub: dict[str, Any], peft_config: Any
) -> tuple[str, dict[str, Any], Adapter | None]:
    """Returns where the model's own weights are, and the adapter to put on them."""
    adapter = Adapter.find(name, hub)
    if adapter is None:
        return name, hub, None if peft_config is None else Adapter(peft_config)
    if peft_config is not None:
        raise ArgumentError(f"plait: {name} holds an adapter already, so leave peft_config out")
    if find_file(name, CONFIG_NAME, hub):
        return name, hub, adapter
    if not (base := adapter.config.base_model_name_or_path):
        raise ArgumentError(f"plait: the adapter {name} does not name its base model")
    return base, hub | {"revision": adapter.config.revision, "subfolder": ""}, adapter


def _find_ties(model: Any) -> list[list[str]]:
    places = aliases(dict(model.named_parameters(remove_duplicate=False))).values()
    is_repeated = model.all_tied_weights_keys.__contains__
    return [sorted(names, key=is_repeated) for names in places if len(names) > 1]
