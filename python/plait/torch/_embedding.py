"""Embedding layers whose rows live in a table of the parameter server."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait._errors import ArgumentError
from plait.ps import Prefetch, Table
from plait.ps._arguments import choice, optional_integer

_MAX_PREFETCHES = 64


class _Lookup(torch.autograd.Function):
    """Adds pulled rows to the autograd graph, and pushes their gradients in backward()."""

    @staticmethod
    def forward(
        ctx: Any, _anchor: Tensor, table: Table, keys: Tensor, rows: list[Tensor]
    ) -> Tensor:
        ctx.table, ctx.keys = table, keys
        return rows[0]  # A tensor passed directly, not in a list, would come back as a view.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[None, None, None, None]:
        ctx.table._accumulate(ctx.keys, gradients.cpu())
        return None, None, None, None


class _TableLayer(nn.Module):
    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise ArgumentError(
                f"plait: {type(self).__name__} takes a table from job.table(), not {table!r}"
            )
        self.table = table
        self.embedding_dim = table.dim
        self.padding_idx = optional_integer("padding_idx", padding_idx)
        self._prefetches: deque[tuple[Tensor, Prefetch]] = deque(maxlen=_MAX_PREFETCHES)

    def prefetch(self, ids: Tensor) -> None:
        """Starts to pull the rows of a later call with equal ids."""
        keys, _ = self._keys(ids)
        self._prefetches.append((keys, self.table.prefetch(keys, create=self._learning())))

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _learning(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def _keys(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The ids, copied to the CPU. With `padding_idx`: the other ids, flat, and their mask."""
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise ArgumentError(f"plait: ids must be a tensor of int64 or int32, not {found}")
        keys = ids.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
        if self.padding_idx is None:
            return keys, None
        real = keys != self.padding_idx
        return keys[real], real.to(ids.device)

    def _rows(self, keys: Tensor, device: torch.device) -> Tensor:
        learning = self._learning()
        pulled = self._take_prefetched(keys)
        if pulled is None:
            pulled = self.table.pull(keys, create=learning)
        rows: Tensor = pulled.to(device)
        if not learning:
            return rows
        anchor = torch.empty(0, device=device, requires_grad=True)
        tracked: Tensor = _Lookup.apply(anchor, self.table, keys, [rows])
        return tracked

    def _take_prefetched(self, keys: Tensor) -> Any:
        for position, (fetched, prefetch) in enumerate(self._prefetches):
            if torch.equal(fetched, keys):
                del self._prefetches[position]
                return prefetch.wait()
        return None


class Embedding(_TableLayer):
    """nn.Embedding for any int64 ids, with its rows and their optimiser on the servers.

    backward() sends the gradients, and job.step() applies those of all calls since the last one. In
    eval mode and under no_grad() nothing is stored or trained. Rows are on the device of the ids.

    Args:
        table: From job.table(). Layers may share one.
        padding_idx: An id that gives zeros, and is neither stored nor trained.

    Example:
        >>> items = plait.torch.Embedding(job.table("items", dim=64))
        >>> loss_fn(head(items(ids)), targets).backward()
        >>> job.step()
    """

    __module__ = "plait.torch"

    def __init__(self, table: Table, *, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        keys, real = self._keys(input)
        rows = self._rows(keys, input.device)
        if real is None:
            return rows
        return rows.new_zeros(*input.shape, self.embedding_dim).masked_scatter(
            real[..., None], rows
        )


class EmbeddingBag(_TableLayer):
    """nn.EmbeddingBag in the same way as Embedding.

    Args:
        table: From job.table().
        mode: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: An id that counts in no bag.
    """

    __module__ = "plait.torch"

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        choice("mode", mode, ("sum", "mean", "max"))
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: Tensor,  # noqa: A002
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        keys, real = self._keys(input)
        rows = self._rows(keys, input.device).flatten(end_dim=-2)
        if real is None:
            places, padding = torch.arange(len(rows), device=input.device), None
        else:
            places, padding = real.flatten().cumsum(0) * real.flatten(), 0
            rows = nn.functional.pad(rows, (0, 0, 1, 0))
        return nn.functional.embedding_bag(
            places.view(input.shape),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def tables_in(module: nn.Module) -> list[Table]:
    """The tables of the module's embedding layers, each once."""
    layers = (layer for layer in module.modules() if isinstance(layer, _TableLayer))
    return list(dict.fromkeys(layer.table for layer in layers))
