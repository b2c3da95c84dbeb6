"""Embedding layers whose rows live in a table of the parameter server."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait._errors import ArgumentError
from plait.ps._arguments import choice, optional_integer
from plait.torch._table_backward import Lookup, recomputing_pass
from plait.torch._table_layer import (
    TableLayer,
    check_integers,
    check_table,
    not_compiled,
    unnest_bags,
)

MODES = ("sum", "mean", "max")
_Keys = NDArray[np.int64]


class _Rows(torch.autograd.Function):
    """Adds pulled rows to the autograd graph, and takes their gradients in backward()."""

    @staticmethod
    def forward(ctx: Any, _placeholder: Tensor, call: tuple[Lookup, Any, _Keys, Tensor]) -> Tensor:
        ctx.lookup, ctx.table, ctx.keys, rows = call
        return rows  # A tensor passed directly, not in a tuple, would come back as a view.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, None]:
        table, keys = ctx.table, ctx.keys
        values = gradients.contiguous().numpy(force=True)
        lookup: Lookup = ctx.lookup
        return lookup.backward(
            ctx, lambda: table.prepare(keys, values), lambda: table.pull(keys, True)
        ), None


class _SingleTableLayer(TableLayer):
    def __init__(self, table: Any, padding_idx: int | None) -> None:
        check_table(type(self).__name__, table)
        super().__init__([table])
        self.table = table
        self.embedding_dim: int = table.dim
        self.padding_idx = optional_integer("padding_idx", padding_idx)

    def prefetch(self, ids: Tensor) -> None:
        """Starts to pull the rows of a later call with equal ids."""
        check_integers("ids", ids)
        if self._trainable_tables:
            keys, _ = self._keys(self._flat(ids) if ids.is_nested else ids)
            pending = self.table._native.prefetch(keys, self._is_learning(self.rows))
            self._prefetches.append((keys, pending))

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _flat(self, nested: Tensor) -> Tensor:
        """The ids that forward() looks up."""
        return nested.values()

    def _keys(self, ids: Tensor) -> tuple[_Keys, Tensor | None]:
        """The ids, copied to the CPU. With `padding_idx`: the other ids, flat, and their mask."""
        keys = np.array(ids.numpy(force=True), np.int64, order="C")
        if self.padding_idx is None:
            return keys, None
        real = keys != self.padding_idx
        return keys[real], torch.from_numpy(np.asarray(real)).to(ids.device)

    def _look_up(self, keys: _Keys, shape: tuple[int, ...], ids: Tensor) -> Tensor:
        """The rows as float32, in the shape `shape + (dim,)` and on the device of `ids`."""
        shape = (*shape, self.embedding_dim)
        table, placeholder = self.table, self.rows
        if not self._trainable_tables:
            return torch.from_numpy(table.pull(keys).reshape(shape)).to(ids.device)
        learning, outer = self._is_learning(placeholder), recomputing_pass()
        pulled = self._take_prefetched(keys) if outer is None else None
        if pulled is None:
            pulled = table._native.pull(keys, learning and outer is None)
        rows = torch.from_numpy(pulled.reshape(shape))
        if not ids.is_cpu:
            rows = rows.to(ids.device)
        if learning:
            lookup = Lookup(placeholder, (table,), outer)
            rows = _Rows.apply(placeholder, (lookup, table._native, keys, rows))
        return rows

    def _take_prefetched(self, keys: _Keys) -> Any:
        for position, (fetched, prefetch) in enumerate(self._prefetches):
            if np.array_equal(fetched, keys):
                del self._prefetches[position]
                return prefetch.wait()
        return None


class Embedding(_SingleTableLayer):
    """nn.Embedding for any int64 ids, with its rows and their optimiser on the servers.

    backward() sends the gradients, and job.step() applies those of all calls since the last one.
    Nothing is stored or trained in eval mode, under no_grad() or after requires_grad_(False). Rows
    are on the device of the ids.

    Args:
        table: From job.table() or plait.ps.open(). Layers may share one.
        padding_idx: An id that gives zeros, and is neither stored nor trained.

    Example:
        >>> items = plait.torch.Embedding(job.table("items", dim=64))
        >>> loss_fn(head(items(ids)), targets).backward()
        >>> job.step()
    """

    __module__ = "plait.torch"

    def __init__(self, table: Any, *, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)

    @not_compiled
    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        check_integers("ids", input)
        if not input.is_nested:
            return self._embed(input)
        nested: Any = input
        return torch.nested.nested_tensor_from_jagged(
            self._embed(nested.values()),
            nested.offsets(),
            nested.lengths(),
            jagged_dim=nested._ragged_idx,
            min_seqlen=nested._maybe_min_seqlen,
            max_seqlen=nested._maybe_max_seqlen,
        )

    def _embed(self, ids: Tensor) -> Tensor:
        keys, real = self._keys(ids)
        rows = self._look_up(keys, keys.shape, ids)
        if self._dtype is not torch.float32:
            rows = rows.to(self._dtype)
        if real is None:
            return rows
        return rows.new_zeros(*ids.shape, self.embedding_dim).masked_scatter(real[..., None], rows)


class EmbeddingBag(_SingleTableLayer):
    """nn.EmbeddingBag in the same way as Embedding.

    Args:
        table: From job.table() or plait.ps.open().
        mode: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: An id that counts in no bag.
    """

    __module__ = "plait.torch"

    def __init__(
        self,
        table: Any,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        choice("mode", mode, MODES)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @not_compiled
    def forward(
        self,
        input: Tensor,  # noqa: A002
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        check_integers("ids", input)
        ids, weights, has_last_offset = input, per_sample_weights, self.include_last_offset
        if ids.is_nested:
            if offsets is not None:
                raise ArgumentError("plait: nested ids have their own offsets, and take no others")
            ids, offsets, weights = unnest_bags("ids", ids, weights)
            has_last_offset = False
        keys, real = self._keys(ids)
        rows = self._look_up(keys, (keys.size,), ids)
        if real is None:
            places, padding = torch.arange(keys.size, device=ids.device), None
        else:
            places, padding = real.flatten().cumsum(0) * real.flatten(), 0
            rows = nn.functional.pad(rows, (0, 0, 1, 0))
        pooled = nn.functional.embedding_bag(
            places if ids.dim() == 1 else places.view(ids.shape),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.float(),
            include_last_offset=has_last_offset,
            padding_idx=padding,
        )
        return pooled if self._dtype is torch.float32 else pooled.to(self._dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _flat(self, nested: Tensor) -> Tensor:
        return unnest_bags("ids", nested, None)[0]
