"""The result of an EmbeddingBagCollection."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree


class Columns(NamedTuple):
    """The features in their order, and each one's width."""

    names: tuple[str, ...]
    widths: tuple[int, ...]


# DDP and FSDP find the tensors of an output in a dataclass's fields, or as a pytree's leaves.
@dataclass(eq=False, repr=False)
class PooledEmbeddings:
    """Each feature's pooled rows, side by side in one tensor. It reads like TorchRec's KeyedTensor.

    Example:
        >>> out = layer(features)
        >>> out["user"].shape, out.values().shape
        (torch.Size([32, 16]), torch.Size([32, 80]))
    """

    _values: Tensor
    _columns: Columns

    def __post_init__(self) -> None:
        self._views: dict[str, Tensor] | None = None

    def values(self) -> Tensor:
        """All features, in the shape [batch, sum of the widths]."""
        return self._values

    def keys(self) -> list[str]:
        """The features' names, in the order of their columns."""
        return list(self._columns.names)

    def length_per_key(self) -> list[int]:
        """Each feature's width."""
        return list(self._columns.widths)

    def offset_per_key(self) -> list[int]:
        """Each feature's first column, followed by the number of columns."""
        return [0, *itertools.accumulate(self._columns.widths)]

    def key_dim(self) -> int:
        """The dimension along which the features lie."""
        return 1

    def to_dict(self) -> dict[str, Tensor]:
        """A view of values() for each feature."""
        return dict(self._split())

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._split()[name]
        except KeyError:
            raise KeyError(
                f"plait: no feature is named {name!r}; there are {self.keys()}"
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __repr__(self) -> str:
        return f"<plait.torch.PooledEmbeddings of {self.keys()}, {list(self._values.shape)}>"

    def _split(self) -> dict[str, Tensor]:
        """All views come from one split, so that their backward pass makes one tensor."""
        if self._views is not None:
            return self._views
        names, widths = self._columns
        views = dict(zip(names, self._values.split_with_sizes(widths, 1), strict=True))
        if torch.is_grad_enabled() or not self._values.requires_grad:  # Else they lack the graph.
            self._views = views
        return views


def _unflatten(leaves: Any, columns: Columns) -> PooledEmbeddings:
    (values,) = leaves
    return PooledEmbeddings(values, columns)


PooledEmbeddings.__module__ = "plait.torch"
_pytree.register_pytree_node(
    PooledEmbeddings,
    lambda pooled: ([pooled._values], pooled._columns),
    _unflatten,
    serialized_type_name="plait.torch.PooledEmbeddings",
    flatten_with_keys_fn=lambda pooled: (
        [(_pytree.GetAttrKey("_values"), pooled._values)],
        pooled._columns,
    ),
)
