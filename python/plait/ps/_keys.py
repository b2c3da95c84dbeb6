"""Turns strings into the keys of tables."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _core
from plait._checks import integer
from plait._errors import ArgumentError


def hash_keys(texts: Any, seed: int = 0) -> NDArray[np.int64]:
    """Returns a key for each string, which is the same on every machine and in every release.

    Args:
        texts: str or bytes in any shape: lists, tuples, a NumPy array, or whatever np.asarray()
            takes, such as a column of pandas or pyarrow. A str counts as its UTF-8 bytes.
        seed: Any int64. Features that share a table stay apart if their seeds differ.

    Raises:
        ArgumentError: An item is something else, such as None or a number.

    Example:
        >>> rows = table.pull(plait.ps.hash_keys(["red", "green"]))
    """
    seed = integer("seed", seed)
    if isinstance(texts, list | tuple) and texts and isinstance(texts[0], str | bytes):
        return _hash_objects(list(texts), (len(texts),), seed)
    # Left to itself, NumPy would turn a list's numbers into strings, and drop trailing NULs.
    is_plain = isinstance(texts, list | tuple | str | bytes)
    try:
        found = np.asarray(texts, dtype=object if is_plain else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"plait: hash_keys() needs an array of strings ({error})") from None
    if found.size == 0:
        return np.empty(found.shape, np.int64)
    if found.dtype.kind in "SU":
        return _hash_padded(found, seed)
    if found.dtype.kind in "OT":
        return _hash_objects(found.ravel().tolist(), found.shape, seed)
    advice = "; integers are keys as they are" if found.dtype.kind in "iu" else ""
    raise ArgumentError(f"plait: hash_keys() needs str or bytes, not {found.dtype}{advice}")


def _hash_objects(items: list[Any], shape: tuple[int, ...], seed: int) -> NDArray[np.int64]:
    keys = np.empty(len(items), np.int64)
    done = _core.hash_objects(items, seed, keys)
    if done < len(items):
        raise _refusal(items[done], done, shape)
    return keys.reshape(shape)


def _hash_padded(texts: NDArray[Any], seed: int) -> NDArray[np.int64]:
    """For NumPy's strings of fixed width."""
    rows = np.require(texts, texts.dtype.newbyteorder("="), ["C", "A"]).reshape(-1, 1)
    keys = np.empty(texts.size, np.int64)
    if texts.dtype.kind == "S":
        done = _core.hash_padded_bytes(rows.view(np.uint8), seed, keys)
    else:
        done = _core.hash_padded_unicode(rows.view(np.uint32), seed, keys)
    if done < texts.size:
        raise _refusal(rows.item(done), done, texts.shape)
    return keys.reshape(texts.shape)


def _refusal(item: object, index: int, shape: tuple[int, ...]) -> ArgumentError:
    place = "texts" + "".join(f"[{i}]" for i in np.unravel_index(index, shape))
    if isinstance(item, str):
        return ArgumentError(f"plait: {place} is {reprlib.repr(item)}, which has no UTF-8 form")
    is_missing = item is None or (isinstance(item, float) and np.isnan(item))
    advice = '; give missing values a string, such as ""' if is_missing else ""
    return ArgumentError(
        f"plait: hash_keys() needs str or bytes, but {place} is {reprlib.repr(item)}{advice}"
    )
