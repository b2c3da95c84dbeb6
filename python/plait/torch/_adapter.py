"""The compiled adapter. Importing this builds and loads it."""

from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from plait.torch import _build
from plait.torch._compiler import BuildError


def _load_adapter() -> Any:
    library = _build.build()
    import_module("plait._core")  # Brings in libplait, which the adapter names without a path.
    spec = spec_from_file_location("plait_torch_adapter", library)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"{error}; delete {library} to build it again") from error
    return module


adapter = _load_adapter()
