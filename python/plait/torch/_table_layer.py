"""The base of the layers whose rows live in tables: what makes them behave as PyTorch's own."""

import copy
import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

import plait.ps
from plait._errors import ArgumentError
from plait.ps import Table
from plait.ps._state import in_checkpoint
from plait.torch._placeholder import Placeholder, new_placeholder

_MAX_PREFETCHES = 64
_PLACEHOLDER = "rows"
_Method = TypeVar("_Method", bound=Callable[..., Any])


class TableLayer(nn.Module):
    """Has one parameter, `rows`, which is empty and in no state_dict(). See _placeholder.py."""

    def __init__(self, tables: Sequence[Any]) -> None:
        super().__init__()
        self._all_tables = list(tables)
        self._trainable_tables = [each for each in dict.fromkeys(tables) if isinstance(each, Table)]
        self._dtype = torch.float32
        self._prefetches: deque[Any] = deque(maxlen=_MAX_PREFETCHES)
        self.rows = new_placeholder()
        self.rows.requires_grad_(bool(self._trainable_tables))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        # DDP, FSDP and torch.distributed.checkpoint find what they manage with recurse=False.
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate):
            if recurse or not isinstance(parameter, Placeholder):
                yield name, parameter

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        for _, parameter in super().named_parameters(recurse=recurse):
            yield parameter

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prefetches": deque(maxlen=_MAX_PREFETCHES)}  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update({id(table): table for table in self._all_tables})
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin

    def _is_learning(self, placeholder: Tensor) -> bool:
        return self.training and placeholder.requires_grad and torch.is_grad_enabled()

    def _trained_tables(self) -> list[Table]:
        return self._trainable_tables if self.rows.requires_grad else []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves and casts keep the placeholder's identity, and set the type of the outputs."""
        placeholder = self.rows
        self._parameters[_PLACEHOLDER] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters[_PLACEHOLDER] = placeholder
        converted = fn(placeholder.detach())
        self._dtype = converted.dtype
        Tensor.grad.__set__(placeholder, None)  # type: ignore[union-attr]
        placeholder.data = new_placeholder(converted.device, converted.dtype).data
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + _PLACEHOLDER]
        self._warn_of_missing_rows()

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        if prefix + _PLACEHOLDER in missing:
            missing.remove(prefix + _PLACEHOLDER)
        self._warn_of_missing_rows()

    def _warn_of_missing_rows(self) -> None:
        for table in self._trainable_tables:
            if not in_checkpoint.get() and not table._job._has_warned_of_state_dict:
                table._job._has_warned_of_state_dict = True
                warnings.warn(
                    f"plait: the rows of tables, such as {table.name!r}, are not in a model's "
                    'state_dict(); save both with job.save(path, state={"model": model}), and '
                    "restore them with job.load()",
                    stacklevel=1,
                )


def not_compiled(method: _Method) -> _Method:
    """Like torch.compiler.disable(), which takes a second to import the compiler."""
    opaque = torch._disable_dynamo(method)  # type: ignore[attr-defined]

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        return (opaque if torch.compiler.is_compiling() else method)(*arguments, **options)

    return cast(_Method, call)


def check_table(what: str, table: Any) -> None:
    if not isinstance(table, Table | plait.ps.ReadOnlyTable):
        raise ArgumentError(
            f"plait: {what} takes a table from job.table() or plait.ps.open(), not {table!r}"
        )


def check_integers(what: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int64, torch.int32):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ArgumentError(f"plait: {what} must be a tensor of int64 or int32, not {found}")
    if value.is_nested and value.layout != torch.jagged:
        raise ArgumentError(f"plait: {what} are nested, so they need layout=torch.jagged")


def unnest_bags(what: str, ids: Tensor, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The flat ids, each bag's start and the flat weights of jagged bags."""
    if ids.dim() != 2:
        raise ArgumentError(f"plait: nested {what} must have 2 dimensions, not {ids.dim()}")
    packed: Any = ids.contiguous()  # A narrowed tensor has ids between its bags.
    if weights is not None:
        if not (isinstance(weights, Tensor) and weights.is_nested):
            raise ArgumentError(f"plait: {what} are nested, so their weights must be too")
        weights = weights.contiguous().values()
    return packed.values(), packed.offsets()[:-1], weights


def layers_in(module: nn.Module) -> list[TableLayer]:
    return [layer for layer in module.modules() if isinstance(layer, TableLayer)]


def tables_in(module: nn.Module) -> list[Table]:
    """The tables of the module's layers, each once, except those that are read-only."""
    return list(dict.fromkeys(t for layer in layers_in(module) for t in layer._trainable_tables))
