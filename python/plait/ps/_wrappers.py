"""Keeps DDP and torch.compile out of a model's saved names, so it loads with or without them."""

import sys
from collections.abc import Callable
from typing import Any


def _inner_name(module: Any) -> str | None:
    """The attribute that holds the real module, if this one is a wrapper."""
    nn = sys.modules["torch"].nn
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return "_orig_mod" if module is not None and "_orig_mod" in module._modules else None


def _has_wrappers(value: Any) -> bool:
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(value, torch.nn.Module)
    return is_module and any(map(_inner_name, value.modules()))


def _child(module: Any, name: str) -> Any:
    return None if module is None else module._modules.get(name)


def unwrapped_names(model: Any) -> Callable[[str], str] | None:
    """What turns the model's own keys into saved ones. None if they are the same."""

    def rename(key: str) -> str:
        module, parts = model, []
        for part in key.split("."):
            if part != _inner_name(module):
                parts.append(part)
            module = _child(module, part)
        return ".".join(parts)

    return rename if _has_wrappers(model) else None


def wrapped_names(model: Any) -> Callable[[str], str] | None:
    """The inverse of unwrapped_names()."""

    def rename(key: str) -> str:
        module, parts = model, []
        for part in key.split("."):
            while inner := _inner_name(module):
                parts.append(inner)
                module = _child(module, inner)
            parts.append(part)
            module = _child(module, part)
        return ".".join(parts)

    return rename if _has_wrappers(model) else None
