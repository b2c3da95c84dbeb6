"""plait.torch.EmbeddingBagCollection: many features in one request each way to each server."""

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
    """Features that are looked up together. Most layers have one part; see _divide()."""

    def __init__(self, tables: dict[str, Any], modes: Mapping[str, str], trains: bool) -> None:
        self.names, self.tables = list(tables), list(tables.values())
        self.modes = [modes[name] for name in tables]
        self.only_sums = set(self.modes) == {"sum"}
        self.widths = [table.dim for table in self.tables]
        self.trained = tuple(dict.fromkeys(self.tables)) if trains else ()
        self.trained_flags = [trains] * len(tables)
        self.native = None
        if isinstance(self.tables[0], Table):
            natives = [table._native for table in self.tables]
            self.native = _core.PsCollection(natives, list(map(MODES.index, self.modes)))

    def read(self, features: Any) -> Bags:
        bags = read_bags(self.names, features)
        if bags.weights is not None and not self.only_sums:
            parts = split_features(self.names, bags)
            for name, mode, (_, _, weights) in zip(self.names, self.modes, parts, strict=True):
                # A KeyedJaggedTensor has weights for all features or none, so ones are taken.
                if mode != "sum" and weights is not None and (weights != 1).any():
                    raise ArgumentError(
                        f'plait: feature {name!r} has weights, which need mode "sum", not "{mode}"'
                    )
        return bags

    def start(self, bags: Bags, create: bool) -> Any:
        assert self.native is not None
        try:
            return self.native.start(*bags.arrays(), create)
        except ArgumentError:
            split_features(self.names, bags)  # For wrong offsets, this names the feature.
            raise

    def pool_read_only(self, bags: Bags) -> Tensor:
        """Pools the rows of a checkpoint, which all come from one version of it."""
        features = split_features(self.names, bags)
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
            lambda: native.gradients(values, part.trained_flags),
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
        self._parts: dict[bool, list[_Part]] = {}  # By whether there are weights.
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
                create = learning and outer is None and bool(part.trained)
                native = part.start(bags, create) if native is None else native
            calls.append((part, bags, native))

        results = []
        for part, bags, native in calls:
            if native is None:
                results.append(part.pool_read_only(bags))
                continue
            weights, trained = bags.weights, part.trained if learning else ()
            tracks_weights = weights is not None and weights.requires_grad
            tracks_weights = tracks_weights and torch.is_grad_enabled()
            pooled = native.wait(tracks_weights)
            pooled = pooled.reshape(len(bags.offsets) // len(part.names), sum(part.widths))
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
                self._prefetches.append((part, part.start(bags, learning and bool(part.trained))))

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
        return {**super().__getstate__(), "_parts": {}}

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
            self._frozen, self._parts = names, {}
            self._prefetches.clear()
        return self

    def _read(self, features: Any) -> list[tuple[_Part, Bags]]:
        """Reads all features before any is looked up, so that a wrong one stores no row."""
        read = [(part, part.read(features)) for part in self._divide(weighted=False)]
        if any(bags.weights is not None and not part.only_sums for part, bags in read):
            read = [(part, part.read(features)) for part in self._divide(weighted=True)]
            read = [(p, bags if p.only_sums else bags._replace(weights=None)) for p, bags in read]
        for part, bags in read[1:]:
            first, batch = read[0][0].names, len(bags.offsets) // len(part.names)
            if batch != (expected := len(read[0][1].offsets) // len(first)):
                raise ArgumentError(
                    f"plait: feature {part.names[0]!r} has {batch} bags, but {first[0]!r} has "
                    f"{expected}"
                )
        return read

    def _divide(self, weighted: bool) -> list[_Part]:
        """A lookup asks one job or checkpoint, counts all keys or none, and weights all or none."""
        if weighted not in self._parts:
            groups: dict[tuple[Any, bool, bool], dict[str, Any]] = {}
            for name, table in self._tables.items():
                is_live = isinstance(table, Table)
                source = table._job if is_live else table.checkpoint
                trains = is_live and name not in self._frozen
                takes_weights = weighted and self._modes[name] == "sum"
                groups.setdefault((id(source), trains, takes_weights), {})[name] = table
            parts = [_Part(own, self._modes, trains) for (_, trains, _), own in groups.items()]
            self._parts[weighted] = parts
        return self._parts[weighted]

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
