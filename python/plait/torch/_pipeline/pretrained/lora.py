"""LoRA adapters, through PEFT. It is imported only when there is an adapter."""

import copy
import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from plait._errors import ArgumentError
from plait.torch._pipeline.pretrained.source import find_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# These act through PeftModel's forward code, or on several stages at once.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "trainable_token_indices",
)


def _import_peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError as error:
        raise ArgumentError("plait: LoRA needs PEFT: pip install 'plait[peft]'") from error
    return peft


class Adapter:
    """A new adapter, or with `file` one that was saved."""

    def __init__(self, config: Any, file: str | None = None) -> None:
        if not isinstance(config, _import_peft().LoraConfig) or config.peft_type != "LORA":
            raise ArgumentError(f"plait: only LoRA is supported, not {type(config).__name__}")
        if used := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
            raise ArgumentError(f"plait: LoRA with {used[0]} is not supported")
        self.config = copy.deepcopy(config)
        self._file = file
        self._holds_embeddings = False

    @classmethod
    def find(cls, name: str, hub: dict[str, Any]) -> "Adapter | None":
        """The adapter that the checkpoint holds, if any."""
        if (path := find_file(name, ADAPTER_CONFIG, hub)) is None:
            return None
        config = _import_peft().PeftConfig.from_pretrained(str(Path(path).parent))
        config.inference_mode = False
        if (file := find_file(name, ADAPTER_WEIGHTS, hub)) is None:
            raise ArgumentError(f"plait: the adapter {name} lacks {ADAPTER_WEIGHTS}")
        return cls(config, file)

    def attach(self, model: Any, revision: str | None) -> None:
        """Changes the model in place. The adapters of modules on the meta device stay there."""
        self._model = _import_peft().get_peft_model(model, self.config, revision=revision)
        if getattr(self.config, "ensure_weight_tying", False) and any(
            "lora_embedding" in name for name, _ in model.named_parameters()
        ):
            raise ArgumentError(
                "plait: ensure_weight_tying is not supported for LoRA on embeddings"
            )
        if self._file is not None:
            self._load(self._file)

    def tensors(self) -> dict[str, Tensor]:
        """This rank's part of the adapter, under the keys of PEFT's files."""
        return {key: tensor for key, tensor in self._state().items() if not tensor.is_meta}

    def save_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.config)
        config.inference_mode = True
        config.task_type = config.task_type or "CAUSAL_LM"
        config.save_pretrained(str(folder))

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = _import_peft().get_peft_model_state_dict(
            self._model, save_embedding_layers=self._holds_embeddings
        )
        return state

    def _load(self, file: str) -> None:
        stored = load_file(file)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            result = _import_peft().set_peft_model_state_dict(self._model, stored)
        if missing := [key for key in result.missing_keys if ".lora_" in key]:
            raise ArgumentError(f"plait: {file} lacks {missing[0]}")
        if result.unexpected_keys:
            raise ArgumentError(f"plait: the model has no {result.unexpected_keys[0]} of {file}")
        # PEFT may have saved the embeddings too. The next save must not lose them.
        self._holds_embeddings = any("lora_" not in key for key in stored.keys() - self._state())
