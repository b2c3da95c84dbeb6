"""The entry points through which PyTorch finds Plait. Every `import torch` runs this file."""

import atexit
import os
import sys

from plait.torch._names import GUARD, NAME, REPLACE_GLOO

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _PluginsWithPlaitUnlisted(dict[str, "Any"]):
    """Keeps the installation of Plait from changing programs that do not use it.

    Before 2.14, PyTorch leaves a "cpu:gloo" group without a default backend as soon as keys()
    lists any plugin.
    """

    def keys(self) -> "Any":
        return [name for name in self if name != NAME.upper()]


def register() -> None:
    """Makes "plait" a torch.distributed backend. Loads nothing until a group is created."""
    import torch.distributed as dist

    if NAME.upper() in dist.Backend._plugins:
        return
    if not hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend._plugins = _PluginsWithPlaitUnlisted(dist.Backend._plugins)
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    # Registered this early so that it runs after the user's handlers, which may communicate.
    atexit.register(_close_all)


def autoload() -> None:
    """Registers during `import torch`, which must succeed whatever goes wrong here."""
    setting = os.environ.get(REPLACE_GLOO) or "0"
    try:
        register()
        if setting != "0":
            from plait.torch._replace import replace_gloo

            replace_gloo(setting)
    except Exception as error:
        if setting != "0":
            sys.stderr.write(f"plait: cannot take Gloo's place: {error}\n")
    if (setting := os.environ.get(GUARD) or "0") != "0":
        try:
            from plait.torch._guard import enable

            enable(setting)
        except Exception as error:
            sys.stderr.write(f"plait: warning: the guard is off, since it cannot start: {error}\n")


def create(request: "Any", _options: object) -> "Any":
    """What PyTorch calls for each new group."""
    from plait.torch import _backend

    return _backend.create(request)


def _close_all() -> None:
    if backend := sys.modules.get("plait.torch._backend"):
        backend.adapter.close_all()
