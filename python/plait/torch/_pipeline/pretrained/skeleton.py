"""Builds the whole model with its weights on the meta device, where they take no memory."""

import codecs
import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from plait._errors import ArgumentError
from plait.torch._pipeline.pretrained.source import Weights, find_file, starts_with

_MODEL_ARGUMENTS = ("attn_implementation", "experts_implementation", "trust_remote_code")


def build_skeleton(
    name: str, hub: dict[str, Any], dtype: Any, options: dict[str, Any]
) -> tuple[Any, Weights]:
    """`options` are for the model's constructor, or else override its configuration."""
    options = dict(options)
    for_model = {key: options.pop(key) for key in _MODEL_ARGUMENTS if key in options}
    generation_config = options.pop("generation_config", None)
    config = _read_config(name, hub, options, for_model.get("trust_remote_code"))
    weights = Weights(name, hub)
    if dtype in (None, "auto"):
        dtype = config.dtype or weights.first_float_type()
    chosen = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(chosen, torch.dtype) or not chosen.is_floating_point:
        raise ArgumentError(f'plait: dtype must be a floating-point type or "auto", not {dtype!r}')
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=chosen, **for_model)
    _compute_buffers(model)
    if generation_config is not None:
        model.generation_config = copy.deepcopy(generation_config)
    elif find_file(name, GENERATION_CONFIG_NAME, hub):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    else:
        model.generation_config = transformers.GenerationConfig.from_pretrained(
            name, CONFIG_NAME, _from_model_config=True, **hub
        )
    return model, weights


def _read_config(name: str, hub: dict[str, Any], options: dict[str, Any], trust: Any) -> Any:
    if "quantization_config" in options:
        raise ArgumentError("plait: quantised models cannot be split into stages")
    if (config := copy.deepcopy(options.pop("config", None))) is None:
        _require_config(name, hub)
        config, options = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=trust, **hub, **options
        )
    if unknown := sorted(options.keys() - {"name_or_path", *hub}):
        raise ArgumentError(
            f"plait: {unknown[0]} is no argument of Pipeline.from_pretrained, and no setting of "
            "the model's configuration"
        )
    if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
        raise ArgumentError(f"plait: {name} is quantised, and cannot be split into stages")
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_known = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not (is_known or has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise ArgumentError(f"plait: {name} is a {config.model_type}, not a causal language model")
    config.name_or_path = name
    return config


def _require_config(name: str, hub: dict[str, Any]) -> None:
    path = find_file(name, CONFIG_NAME, hub)
    if path is None and Path(name).is_dir():
        raise ArgumentError(f"plait: {name} holds no {CONFIG_NAME}")
    if path is None:
        raise ArgumentError(
            f"plait: {name} is no folder, and no {CONFIG_NAME} of a model of that name is in the "
            "cache or could be downloaded"
        )
    if starts_with(path, codecs.BOM_UTF8):
        raise ArgumentError(
            f"plait: {path} starts with a byte-order mark, which Transformers cannot read; save it "
            "as plain UTF-8"
        )


def _compute_buffers(model: Any) -> None:
    """Fills the buffers that no checkpoint holds, such as the rotary frequencies."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
