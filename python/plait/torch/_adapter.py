"""The compiled adapter. Importing this loads it, and first builds it if need be."""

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
        fix = f"delete {library} to build it again"
        if library.parent == _build.READY:
            fix = f"install Plait again, or {fix}"
        raise BuildError(f"{error}; {fix}") from error
    return module


adapter = _load_adapter()
