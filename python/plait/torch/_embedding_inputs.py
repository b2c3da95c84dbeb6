"""Turns the inputs of an EmbeddingBagCollection into the flat arrays that the native code takes."""

import functools
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait._errors import ArgumentError
from plait.torch._table_layer import check_integers, unnest_bags

_Integers = NDArray[np.int64]
_shape, _numel = attrgetter("shape"), Tensor.numel


class Bags(NamedTuple):
    """All features' bags, one feature after another."""

    ids: _Integers
    offsets: _Integers  # Where each bag starts.
    counts: list[int] | None  # Each feature's ids. With these, offsets count within a feature.
    weights: Tensor | None  # Of float32, on the CPU. It may require a gradient.
    device: torch.device  # Of the input.

    def arrays(self) -> tuple[_Integers, _Integers, list[int] | None, Any]:
        weights = None if self.weights is None else self.weights.numpy(force=True)
        return self.ids, self.offsets, self.counts, weights


def read_bags(names: list[str], features: Any) -> Bags:
    """The bags of the features `names`, in that order. Other features are ignored."""
    if not isinstance(features, dict | Mapping):
        return _read_keyed(names, features)
    try:
        inputs = [features[name] for name in names]
    except KeyError:
        raise _missing(names, list(features)) from None
    try:
        bags = _read_alike(inputs)
    except (TypeError, ValueError, RuntimeError):
        bags = None  # The slower way names the feature that is wrong.
    return bags or _read_each(names, inputs)


def split_features(names: list[str], bags: Bags) -> list[tuple[Any, Any, Tensor | None]]:
    """Each feature's ids, its offsets counted from 0, and its weights. It checks the offsets."""
    offsets = bags.offsets.reshape(len(names), len(bags.offsets) // len(names))
    if bags.counts is not None:
        ends = np.cumsum([0, *bags.counts])
    else:
        ends = np.append(offsets[:, 0] if offsets.size else [0] * len(names), len(bags.ids))
        offsets = offsets - ends[:-1, None]
    features = []
    for name, starts, begin, end in zip(names, offsets, ends, ends[1:], strict=False):
        if (np.diff(starts, append=end - begin) < 0).any() or starts[:1].any():
            raise ArgumentError(
                f"plait: the offsets of feature {name!r} must start at 0, never fall, and be at "
                f"most its {end - begin} ids"
            )
        weights = None if bags.weights is None else bags.weights[begin:end]
        features.append((bags.ids[begin:end], starts, weights))
    return features


def _read_alike(inputs: list[Any]) -> Bags | None:
    """Reads features of one form with no tensor operation for each. None if they are not."""
    kinds = set(map(type, inputs))
    if kinds == {Tensor}:
        shape, *others = set(map(_shape, inputs))
        if others or len(shape) not in (1, 2):
            return None
        width = shape[1] if len(shape) == 2 else 1
        ids, counts = torch.cat(inputs).flatten(), [shape[0] * width] * len(inputs)
        offsets = _even_offsets(shape[0], width, len(inputs), torch.device("cpu"))
        weights = None
    elif kinds <= {tuple, list}:
        parts, starts, *rest = zip(*inputs, strict=True)
        ids, offsets, counts = torch.cat(parts), torch.cat(starts), list(map(_numel, parts))
        if len(rest) > 1 or len(set(map(_numel, starts))) > 1:
            return None
        weights = torch.cat(rest[0]) if rest else None
        if weights is not None:
            if not weights.is_floating_point() or weights.dim() != 1:
                return None
            if list(map(_numel, rest[0])) != counts:
                return None
    else:
        return None
    if not (_are_flat_integers(ids) and _are_flat_integers(offsets)):
        return None
    return Bags(_array(ids), _array(offsets), counts, _floats(weights), ids.device)


def _read_each(names: list[str], inputs: list[Any]) -> Bags:
    ids, offsets, weights = zip(*map(_read_feature, names, inputs), strict=True)
    device = ids[0].device
    for name, own_ids, own_offsets in zip(names, ids, offsets, strict=True):
        if own_offsets.numel() != offsets[0].numel():
            raise ArgumentError(
                f"plait: feature {name!r} has {len(own_offsets)} bags, but {names[0]!r} has "
                f"{len(offsets[0])}; offsets hold each bag's start, and not the last one's end"
            )
        if own_ids.device != device or own_offsets.device != device:
            raise ArgumentError(
                f"plait: feature {name!r} is not on {device}, as the ids of {names[0]!r} are"
            )
    counts, all_weights = list(map(_numel, ids)), None
    if any(each is not None for each in weights):
        all_weights = torch.cat(
            [
                torch.ones(count, device=device) if each is None else each.to(device)
                for count, each in zip(counts, weights, strict=True)
            ]
        )
    flat_ids, flat_offsets = _array(torch.cat(ids)), _array(torch.cat(offsets))
    return Bags(flat_ids, flat_offsets, counts, _floats(all_weights), device)


def _read_feature(name: str, value: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    if isinstance(value, Tensor):
        value = value, None
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        found = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
        raise ArgumentError(
            f"plait: feature {name!r} must be a tensor of ids, (ids, offsets) or "
            f"(ids, offsets, weights), not {found}"
        )
    ids, offsets, weights = value if len(value) == 3 else (value[0], value[1], None)
    what = f"the ids of feature {name!r}"
    check_integers(what, ids)
    if offsets is not None:
        check_integers(f"the offsets of feature {name!r}", offsets)
        if ids.dim() != 1 or offsets.dim() != 1:
            raise ArgumentError(
                f"plait: feature {name!r} has offsets, so these and its ids must have 1 dimension, "
                f"not {offsets.dim()} and {ids.dim()}"
            )
    elif ids.is_nested:
        ids, offsets, weights = unnest_bags(what, ids, weights)
    elif ids.dim() in (1, 2):
        offsets = _even_offsets(ids.shape[0], ids.shape[1] if ids.dim() == 2 else 1, 1, ids.device)
    else:
        raise ArgumentError(f"plait: {what} must have 1 or 2 dimensions, not {ids.dim()}")
    if weights is not None:
        _check_weights(f"feature {name!r}", weights, ids)
        weights = weights.flatten()
    return ids.flatten(), offsets, weights


def _read_keyed(names: list[str], keyed: Any) -> Bags:
    """Reads an object with the methods of TorchRec's KeyedJaggedTensor."""
    keys = _ask(keyed, "keys")
    # TorchRec's offsets() would compute them with an operator of FBGEMM's.
    given = _ask(keyed, "offsets_or_none" if hasattr(keyed, "offsets_or_none") else "offsets")
    lengths: Any = _ask(keyed, "lengths") if given is None else None
    if keys is None or (given is None and lengths is None):
        raise ArgumentError(
            "plait: the features must be a dict by name or a KeyedJaggedTensor, not "
            f"{type(keyed).__name__}"
        )
    if _ask(keyed, "variable_stride_per_key"):
        raise ArgumentError("plait: all features of a KeyedJaggedTensor must have one batch size")
    keys, values = list(keys), _ask(keyed, "values")
    if keys != names and not set(names) <= set(keys):
        raise _missing(names, keys)
    check_integers("the values of a KeyedJaggedTensor", values)
    check_integers("its lengths or offsets", lengths if given is None else given)
    ids = _array(values).reshape(-1)
    if given is None:
        offsets = np.zeros(lengths.numel() + 1, np.int64)
        _array(lengths).cumsum(out=offsets[1:])
    else:
        offsets = _array(given).reshape(-1)
    batch, left_over = divmod(len(offsets) - 1, len(keys))
    if left_over or batch < 0 or offsets[0] != 0 or offsets[-1] != len(ids):
        raise ArgumentError(
            f"plait: the KeyedJaggedTensor has {len(keys)} keys and {len(ids)} values, which its "
            f"{len(offsets) - 1} lengths or their offsets do not fit"
        )
    if (weights := _ask(keyed, "weights_or_none")) is not None:
        _check_weights("the KeyedJaggedTensor", weights, values)
    bags = Bags(ids, offsets[:-1], None, _floats(weights), values.device)
    return bags if keys == names else _select(names, keys, bags, offsets)


def _select(names: list[str], keys: list[str], bags: Bags, offsets: _Integers) -> Bags:
    """Takes the features `names` out of bags whose features are `keys`."""
    batch = len(bags.offsets) // len(keys)
    places = dict(zip(keys, range(len(keys)), strict=True))
    chosen = np.array([places[name] for name in names])
    begins, ends = offsets[chosen * batch], offsets[(chosen + 1) * batch]
    if (wrong := (begins < 0) | (ends < begins) | (ends > len(bags.ids))).any():
        raise ArgumentError(
            f"plait: the offsets of feature {names[wrong.argmax()]!r} fall, or lie outside the "
            f"{len(bags.ids)} values of the KeyedJaggedTensor"
        )
    counts = ends - begins
    taken = np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)
    starts = bags.offsets.reshape(len(keys), batch)[chosen] - begins[:, None]
    weights = None if bags.weights is None else bags.weights[torch.from_numpy(taken)]
    return Bags(bags.ids[taken], starts.reshape(-1), counts.tolist(), weights, bags.device)


def _ask(value: Any, method: str) -> Any:
    bound = getattr(value, method, None)
    return bound() if callable(bound) else None


def _missing(names: Sequence[str], given: list[Any]) -> ArgumentError:
    name = next(name for name in names if name not in given)
    return ArgumentError(f"plait: the input lacks the feature {name!r}; it has {given}")


def _check_weights(what: str, weights: Any, ids: Tensor) -> None:
    if not (isinstance(weights, Tensor) and weights.is_floating_point()):
        found = weights.dtype if isinstance(weights, Tensor) else type(weights).__name__
        raise ArgumentError(f"plait: the weights of {what} must be a tensor of floats, not {found}")
    if weights.shape != ids.shape:
        raise ArgumentError(
            f"plait: the weights of {what} have the shape {list(weights.shape)}, but its ids have "
            f"{list(ids.shape)}"
        )


@functools.lru_cache(maxsize=64)
def _even_offsets(batch: int, width: int, features: int, device: torch.device) -> Tensor:
    return (torch.arange(batch, device=device) * width).repeat(features)


def _are_flat_integers(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


def _array(tensor: Tensor) -> _Integers:
    return np.ascontiguousarray(tensor.numpy(force=True), np.int64)


def _floats(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights.to("cpu", torch.float32).contiguous()
