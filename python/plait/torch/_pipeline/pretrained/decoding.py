"""Reads generate()'s options, and chooses each next token as Transformers does."""

import copy
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError

_DEFAULT_NEW_TOKENS = 20
_UNSUPPORTED = (
    "return_dict_in_generate",
    "stop_strings",
    "token_healing",
    "output_attentions",
    "output_hidden_states",
)


def read_options(model: Any, generation_config: Any, options: dict[str, Any]) -> Any:
    """The model's generation_config with the caller's changes."""
    try:
        config, unknown = model._prepare_generation_config(generation_config, **options)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"plait: {error}") from error
    refused = [name for name in _UNSUPPORTED if getattr(config, name, None)] + list(unknown)
    if config.guidance_scale not in (None, 1):
        refused.append("guidance_scale")
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        refused.append(mode.replace("_", " "))
    if refused:
        raise ArgumentError(f"plait: {refused[0]} is not supported")
    givers = (generation_config, model.generation_config)
    has_length = options.get("max_length") or any(each and each.max_length for each in givers)
    if config.max_new_tokens is None and not has_length:
        config.max_new_tokens = _DEFAULT_NEW_TOKENS
    model._prepare_special_tokens(config, device="cpu")
    return config


def infer_mask(config: Any, tokens: Tensor) -> Tensor:
    """Masks the padding token, unless it also ends texts."""
    pad, eos = config._pad_token_tensor, config._eos_token_tensor
    if pad is None or (eos is not None and pad in eos):
        return torch.ones_like(tokens)
    return tokens.ne(pad).long()


class Decoder:
    """Extends the rows of one micro-batch.

    It has random numbers of its own, because the order of micro-batches depends on timing.
    """

    def __init__(
        self, model: Any, config: Any, tokens: Tensor, mask: Tensor, seed: int, device: torch.device
    ) -> None:
        self._config = config = copy.copy(config)
        self._tokens = tokens = tokens.to(device)
        length = tokens.shape[1]
        if config.max_new_tokens is not None:
            config.max_length = length + config.max_new_tokens
        if config.min_new_tokens is not None:
            config.min_length = length + config.min_new_tokens
        if config.max_length <= length:
            raise ArgumentError(
                f"plait: the prompt has {length} tokens, and max_length is {config.max_length}; "
                "pass max_new_tokens"
            )
        model._prepare_special_tokens(config, device=device)
        self._processors = model._get_logits_processor(
            config, length, tokens, device=device, model_kwargs={"attention_mask": mask.to(device)}
        )
        self._stops = model._get_stopping_criteria(config, [])
        self._random = torch.Generator(device).manual_seed(seed)
        self._ended = torch.zeros(len(tokens), dtype=torch.bool, device=device)

    def extend(self, logits: Tensor) -> tuple[Tensor, bool]:
        """Returns all tokens so far, and whether every row has ended."""
        scores = self._processors(self._tokens, logits[:, -1].to(torch.float32, copy=True))
        if self._config.do_sample:
            chosen = torch.multinomial(scores.softmax(-1), 1, generator=self._random)[:, 0]
        else:
            chosen = scores.argmax(-1)
        if self._config._eos_token_tensor is not None:
            chosen = torch.where(self._ended, self._config._pad_token_tensor, chosen)
        self._tokens = torch.cat([self._tokens, chosen[:, None]], 1)
        self._ended |= self._stops(self._tokens, None)
        return self._tokens.cpu(), bool(self._ended.all())
