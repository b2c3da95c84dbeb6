"""Lets plait.init() and the PyTorch backend find each other's open context.

The two then share threads and connections. Both are looked up in sys.modules, so that neither
imports the other.
"""

import sys
from typing import Any

from plait import _core


def backend_group(process_group: Any = None) -> _core.Group | None:
    """The group by which Plait serves a torch process group, by default the default one.

    The backend owns its order of calls: form new groups from it, but make no collective on it.
    """
    module = sys.modules.get("plait.torch._backend")  # Loaded if Plait has served any group.
    if module is None:
        return None
    if process_group is None:
        process_group = sys.modules["torch.distributed"].group.WORLD
    backend = module.backend_of(process_group)
    capsule = None if backend is None else backend._group_to_share()
    return None if capsule is None else _core.group_in(capsule)


def open_world() -> _core.Group | None:
    """The world of plait.init(), if that is open."""
    context = getattr(sys.modules.get("plait._context"), "_open", None)
    return None if context is None else context.world


def complete_options(options: object) -> None:
    """The PyTorch adapter calls this with a capsule of the options for each new context."""
    _core.complete_options(options, open_world())
