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
# PEFT computes these from every layer's weights, and a rank has only its own.
_UNSUPPORTED_INITS = ("astra", "corda", "loftq", "mica", "olora", "pissa")


def _import_peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError as error:
        raise ArgumentError("plait: LoRA needs PEFT: pip install 'plait[peft]'") from error
    return peft


class Adapter:
    """A new adapter, or with `file` one that was saved.

    Attributes:
        holds_embeddings: The model's embedding and head are saved with it.
    """

    def __init__(self, config: Any, file: str | None = None) -> None:
        if not isinstance(config, _import_peft().LoraConfig) or config.peft_type != "LORA":
            raise ArgumentError(f"plait: only LoRA is supported, not {type(config).__name__}")
        if used := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
            raise ArgumentError(f"plait: LoRA with {used[0]} is not supported")
        if (init := str(config.init_lora_weights)).lower().startswith(_UNSUPPORTED_INITS):
            raise ArgumentError(f"plait: LoRA with init_lora_weights={init!r} is not supported")
        self.config = copy.deepcopy(config)
        self._file = file
        self.holds_embeddings = False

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
            self._model, save_embedding_layers=self.holds_embeddings
        )
        return state

    def _require_same_vocabulary(self, stored: dict[str, Tensor], file: str) -> None:
        embedding = self._model.get_input_embeddings()
        path = next(path for path, each in self._model.named_modules() if each is embedding)
        saved = stored.get(f"{path}.weight", stored.get(f"{path}.base_layer.weight"))
        if saved is not None and len(saved) != len(embedding.weight):
            raise ArgumentError(
                f"plait: {file} has {len(saved)} tokens, but the model has "
                f"{len(embedding.weight)}; pass resize_token_embeddings={len(saved)}"
            )

    def _load(self, file: str) -> None:
        # With added tokens, PEFT writes a trained embedding again under a key that it never reads.
        stored = {key: t for key, t in load_file(file).items() if ".modules_to_save." not in key}
        self._require_same_vocabulary(stored, file)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            result = _import_peft().set_peft_model_state_dict(self._model, stored)
        if missing := [key for key in result.missing_keys if ".lora_" in key]:
            raise ArgumentError(f"plait: {file} lacks {missing[0]}")
        if result.unexpected_keys:
            raise ArgumentError(f"plait: the model has no {result.unexpected_keys[0]} of {file}")
        # PEFT may have saved the embeddings too. The next save must not lose them.
        self.holds_embeddings |= any("lora_" not in key for key in stored.keys() - self._state())
