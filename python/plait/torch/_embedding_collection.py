"""plait.torch.EmbeddingBagCollection: many features in one request each way to each server."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from typing_extensions import Self

from plait import _core
from plait._errors import ArgumentError
from plait.ps import Table
from plait.ps._arguments import choice
from plait.torch._embedding import MODES
from plait.torch._embedding_inputs import Bags, read_bags, split_features
from plait.torch._embedding_outputs import Columns, PooledEmbeddings
from plait.torch._table_backward import Lookup, recomputing_pass
from plait.torch._table_layer import TableLayer, check_table, not_compiled


class _Part:
    """The features of one job or of one checkpoint, which are looked up together."""

    def __init__(
        self, tables: dict[str, Any], modes: Mapping[str, str], frozen: frozenset[str]
    ) -> None:
        self.names, self.tables = list(tables), list(tables.values())
        self.modes = [modes[name] for name in tables]
        self.widths = [table.dim for table in self.tables]
        self.width = sum(self.widths)
        is_live = isinstance(self.tables[0], Table)
        self.trains = [is_live and name not in frozen for name in tables]
        self.trained_tables = frozenset(itertools.compress(self.tables, self.trains))
        self.native = None
        if is_live:
            natives = [table._native for table in self.tables]
            self.native = _core.PsCollection(natives, list(map(MODES.index, self.modes)))

    def batch_size(self, bags: Bags) -> int:
        return len(bags.offsets) // len(self.names)

    def start(self, bags: Bags, create: bool) -> _core.PsLookup:
        assert self.native is not None
        try:
            return self.native.start(*bags.arrays(), create and self.trains)
        except ArgumentError as error:
            refusal = error
        self._split(bags)  # Unlike the native code, its errors have the feature's name.
        raise refusal

    def pool_read_only(self, bags: Bags) -> Tensor:
        """Pools the rows of a checkpoint, which all come from one version of it."""
        features = self._split(bags)
        wanted: dict[str, list[Tensor]] = {}
        for table, (ids, _, _) in zip(self.tables, features, strict=True):
            wanted.setdefault(table.name, []).append(torch.from_numpy(ids))
        pulled = self.tables[0].checkpoint.pull({k: torch.cat(ids) for k, ids in wanted.items()})
        rows = {
            name: iter(torch.as_tensor(pulled[name]).split_with_sizes(list(map(len, ids))))
            for name, ids in wanted.items()
        }
        pooled = [
            nn.functional.embedding_bag(
                torch.arange(len(ids), device="cpu"),
                next(rows[table.name]),
                torch.from_numpy(offsets),
                mode=mode,
                per_sample_weights=weights if mode == "sum" else None,
            )
            for table, mode, (ids, offsets, weights) in zip(
                self.tables, self.modes, features, strict=True
            )
        ]
        return torch.cat(pooled, 1)

    def _split(self, bags: Bags) -> list[tuple[Any, Any, Tensor | None]]:
        features = split_features(self.names, bags)
        for name, mode, (_, _, weights) in zip(self.names, self.modes, features, strict=True):
            # A KeyedJaggedTensor has weights for all features or none, so weights of 1 are taken.
            if mode != "sum" and weights is not None and (weights != 1).any():
                raise ArgumentError(
                    f'plait: feature {name!r} has weights, which need mode "sum", not "{mode}"'
                )
        return features


class _Pooled(torch.autograd.Function):
    """Adds pooled rows to the autograd graph, and takes their gradients in backward()."""

    @staticmethod
    def forward(ctx: Any, _placeholder: Tensor, _weights: Tensor | None, call: Any) -> Tensor:
        ctx.lookup, ctx.part, ctx.native, ctx.uncounted, values = call
        return torch.from_numpy(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        part, native, values = ctx.part, ctx.native, gradients.contiguous().numpy(force=True)
        of_placeholder = ctx.lookup.backward(
            ctx,
            lambda: native.gradients(values, part.trains),
            lambda: part.start(ctx.uncounted, True).wait(False),
        )
        if not ctx.needs_input_grad[1]:
            return of_placeholder, None, None
        return of_placeholder, torch.from_numpy(native.weight_gradients(values)), None


class EmbeddingBagCollection(TableLayer):
    """An EmbeddingBag for each of many features, at about the cost of one call.

    It is called with a dict by feature, or with TorchRec's KeyedJaggedTensor. A value of the dict
    is `(ids, offsets)`, `(ids, offsets, weights)`, or a tensor of ids: 2-D or nested with a bag in
    each row, or 1-D with one id a bag. Features that the layer lacks are ignored.

    Args:
        tables: Each feature's table, from job.table() or plait.ps.open(). Features may share one.
        mode: "sum", "mean" or "max", or a dict with one of these for each feature.

    Example:
        >>> layer = plait.torch.EmbeddingBagCollection({"user": users, "clicked": items})
        >>> out = layer({"user": user_ids, "clicked": (item_ids, offsets)})
        >>> loss_fn(head(out.values()), targets).backward()
        >>> job.step()
    """

    __module__ = "plait.torch"

    def __init__(self, tables: Mapping[str, Any], mode: str | Mapping[str, str] = "sum") -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise ArgumentError(
                f"plait: EmbeddingBagCollection takes a dict of tables by feature, not {tables!r}"
            )
        modes = dict(mode) if isinstance(mode, Mapping) else dict.fromkeys(tables, mode)
        for name in modes.keys() - tables.keys():
            raise ArgumentError(f"plait: mode names {name!r}, which is not among the features")
        for name, table in tables.items():
            if not isinstance(name, str):
                raise ArgumentError(f"plait: a feature's name must be text, not {name!r}")
            check_table(f"feature {name!r}", table)
            choice(f"the mode of feature {name!r}", modes.get(name), MODES)
        super().__init__(list(tables.values()))
        self._tables, self._modes = dict(tables), modes
        self._columns = Columns(tuple(tables), tuple(table.dim for table in tables.values()))
        self._frozen: frozenset[str] = frozenset()
        self._parts: list[_Part] = []  # Made by the first call.
        self.embedding_dim = sum(self._columns.widths)

    @property
    def tables(self) -> dict[str, Any]:
        """Each feature's table."""
        return dict(self._tables)

    @not_compiled
    def forward(self, features: Any) -> PooledEmbeddings:
        placeholder, outer = self.rows, recomputing_pass()
        learning = self._is_learning(placeholder)
        calls = []
        for part, bags in self._read(features):
            native = None
            if part.native is not None:
                native = self._take_prefetched(part, bags) if outer is None else None
                native = native or part.start(bags, create=learning and outer is None)
            calls.append((part, bags, native))

        results = []
        for part, bags, native in calls:
            if native is None:
                results.append(part.pool_read_only(bags))
                continue
            weights, trained = bags.weights, part.trained_tables if learning else ()
            tracks_weights = weights is not None and weights.requires_grad
            tracks_weights = tracks_weights and torch.is_grad_enabled()
            pooled = native.wait(tracks_weights).reshape(part.batch_size(bags), part.width)
            if trained or tracks_weights:
                lookup = Lookup(placeholder, trained, outer)
                call = lookup, part, native, None if outer is None else bags, pooled
                anchor = placeholder if trained else None
                results.append(_Pooled.apply(anchor, weights, call))
            else:
                results.append(torch.from_numpy(pooled))
        values = results[0] if len(results) == 1 else self._join(calls, results)
        return PooledEmbeddings(values.to(bags.device, self._dtype), self._columns)

    def prefetch(self, features: Any) -> None:
        """Starts to pull the rows of a later call with equal features."""
        learning = self._is_learning(self.rows)
        for part, bags in self._read(features):
            if part.native is not None:
                self._prefetches.append((part, part.start(bags, learning)))

    def freeze(self, *features: Any) -> Self:
        """Stops these features from training, storing or counting rows, until unfreeze().

        Each is a feature's name, or a table, which stands for all of its features.
        """
        return self._set_frozen(self._frozen | self._names_of(features))

    def unfreeze(self, *features: Any) -> Self:
        """Undoes freeze() for these features or tables."""
        return self._set_frozen(self._frozen - self._names_of(features))

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): {table.name!r}, {table.dim}, mode={self._modes[name]!r}"
            + (", frozen" if name in self._frozen else "")
            for name, table in self._tables.items()
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_parts": []}

    def _trained_tables(self) -> list[Table]:
        used = {table for name, table in self._tables.items() if name not in self._frozen}
        return [table for table in super()._trained_tables() if table in used]

    def _names_of(self, features: Iterable[Any]) -> set[str]:
        names = set()
        for wanted in features:
            found = {name for name, table in self._tables.items() if wanted in (name, table)}
            if not found:
                raise ArgumentError(f"plait: the layer has no feature or table {wanted!r}")
            names |= found
        return names

    def _set_frozen(self, names: frozenset[str]) -> Self:
        if names != self._frozen:
            self._frozen, self._parts = names, []
            self._prefetches.clear()
        return self

    def _read(self, features: Any) -> list[tuple[_Part, Bags]]:
        self._parts = self._parts or self._divide()
        read = [(part, read_bags(part.names, features)) for part in self._parts]
        first, first_bags = read[0]
        for part, bags in read[1:]:
            if part.batch_size(bags) != first.batch_size(first_bags):
                raise ArgumentError(
                    f"plait: feature {part.names[0]!r} has {part.batch_size(bags)} bags, but "
                    f"{first.names[0]!r} has {first.batch_size(first_bags)}"
                )
        return read

    def _divide(self) -> list[_Part]:
        by_source: dict[int, dict[str, Any]] = {}
        for name, table in self._tables.items():
            source = table._job if isinstance(table, Table) else table.checkpoint
            by_source.setdefault(id(source), {})[name] = table
        return [_Part(tables, self._modes, self._frozen) for tables in by_source.values()]

    def _take_prefetched(self, part: _Part, bags: Bags) -> Any:
        for position, (owner, native) in enumerate(self._prefetches):
            if owner is part and native.matches(*bags.arrays()):
                del self._prefetches[position]
                return native
        return None

    def _join(self, calls: list[tuple[_Part, Bags, Any]], results: list[Tensor]) -> Tensor:
        columns: dict[str, Tensor] = {}
        for (part, _, _), values in zip(calls, results, strict=True):
            columns.update(zip(part.names, values.split_with_sizes(part.widths, 1), strict=True))
        return torch.cat([columns[name] for name in self._tables], 1)
