"""Takes the state of the user's objects for a save, and gives it back to them in a load."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from plait import _core
from plait._checks import is_text
from plait._errors import ArgumentError, quote
from plait.ps._saved_state import SavedState, name_bytes, pack, unpack
from plait.ps._wrappers import unwrapped_names, wrapped_names

# True while a save or a load calls state_dict() or load_state_dict().
in_checkpoint: ContextVar[bool] = ContextVar("in_checkpoint", default=False)


def _checked(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise ArgumentError(
            f'plait: state must be a dict by name, such as {{"model": model}}, '
            f"not a {type(state).__name__}"
        )
    for name in state:
        if not is_text(name):
            raise ArgumentError(f"plait: the names in state must be text, not {name!r}")
    return dict(state)


@contextmanager
def _checkpointing() -> Iterator[None]:
    token = in_checkpoint.set(True)
    try:
        yield
    finally:
        in_checkpoint.reset(token)


def _renamed(values: Any, rename: Callable[[str], str] | None) -> Any:
    """A module's state dict with other keys."""
    if rename is None or not isinstance(values, Mapping):
        return values
    renamed: Any = OrderedDict((rename(key), value) for key, value in values.items())
    if (versions := getattr(values, "_metadata", None)) is not None:
        # Its keys are the paths of modules, so they are renamed like the start of a key.
        paths = (rename(f"{path}." if path else "").removesuffix(".") for path in versions)
        renamed._metadata = OrderedDict(zip(paths, versions.values(), strict=True))
    return renamed


def _failure(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class _Saver:
    """Takes the objects' state dicts now, and packs them if this worker leads the save.

    An error is held back until then, so that all workers raise it and none is left waiting.
    """

    def __init__(self, state: Any) -> None:
        self.cause: Exception | None = None
        self._values: dict[str, Any] = {}
        self._subject = ""
        try:
            with _checkpointing():
                for name, value in _checked(state).items():
                    self._subject = f"cannot save state {name!r}: "
                    if callable(getattr(value, "state_dict", None)):
                        self._values[name] = _renamed(value.state_dict(), unwrapped_names(value))
                    else:
                        self._values[name] = value
        except Exception as error:
            self.cause = error

    def __call__(self) -> dict[bytes, bytes] | bytes:
        """The packed values by name, or the text of an error."""
        if self.cause is not None:
            return _failure(self._subject + quote(self.cause))
        try:
            return {name_bytes(name): pack(name, value) for name, value in self._values.items()}
        except Exception as error:
            self.cause = error
            return _failure(quote(error))


class _Restorer:
    """Restores objects from a checkpoint's state, and can undo that."""

    def __init__(self, state: Any) -> None:
        self.cause: Exception | None = None
        self._state = state
        self._backups: list[tuple[str, Any, bytes]] = []

    def __call__(self, native: _core.PsState) -> bytes | None:
        """Returns the text of an error, if there is one."""
        saved, subject = SavedState(native), ""
        try:
            state = _checked(self._state)
            if missing := [name for name in state if name not in saved]:
                held = ", ".join(map(repr, saved)) or "none"
                return _failure(f"the checkpoint has no state {missing[0]!r}\n  saved: {held}")
            targets = {n: v for n, v in state.items() if hasattr(v, "load_state_dict")}
            with _checkpointing():
                # Restoring one object may change another, so all backups come first.
                for name, target in targets.items():
                    subject = f"cannot restore state {name!r}: "
                    if hasattr(target, "state_dict") and not _is_lazy(target):
                        self._backups.append((name, target, pack(name, target.state_dict())))
                for name, target in targets.items():
                    subject = f"cannot restore state {name!r}: "
                    target.load_state_dict(_renamed(saved[name], wrapped_names(target)))
        except Exception as error:
            self.cause = error
            return _failure(subject + quote(error))
        return None

    def undo(self) -> None:
        with _checkpointing():
            for name, target, packed in self._backups:
                with suppress(Exception):  # The load's own error says more.
                    target.load_state_dict(unpack(name, np.frombuffer(packed, np.uint8)))


@contextmanager
def saving(state: Any) -> Iterator[_Saver | None]:
    """Yields what the native save calls for the state."""
    saver = None if state is None else _Saver(state)
    try:
        yield saver
    except ArgumentError as error:
        if saver is not None:
            error.__cause__ = saver.cause
        raise


@contextmanager
def restoring(state: Any) -> Iterator[_Restorer | None]:
    """Yields what the native load calls with the state. If the load fails, that is undone."""
    restorer = None if state is None else _Restorer(state)
    try:
        yield restorer
    except BaseException as error:
        if restorer is not None:
            restorer.undo()
            error.__cause__ = restorer.cause or error.__cause__
        raise


def _is_lazy(target: Any) -> bool:
    """Whether it is a module with parameters that have no shape yet, and so no values to keep."""
    modules = target.modules() if callable(getattr(target, "modules", None)) else ()
    return any(getattr(module, "has_uninitialized_params", bool)() for module in modules)
