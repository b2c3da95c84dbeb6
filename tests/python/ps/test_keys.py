"""What may serve as keys: integers of every type, and the hashes of strings."""

import numpy as np
import pytest

import plait
from plait import ps

from .jobs import counter, on_workers

TEXTS = ["", "a", "user-42", "café", "a\0b", "\x7f\x80\u07ff\u0800\uffff", "東京🙂", "x" * 99]


def test_hashes_never_change():
    """These are XXH64's values, from its reference library."""
    assert ps.hash_keys(["", "user-42", "café"]).tolist() == [
        -1205034819632174695,
        4142921581652311169,
        -7331673579364787606,
    ]
    assert ps.hash_keys("user-42", seed=1) == -8305382606875308211
    assert ps.hash_keys("東京🙂", seed=-1) == -5624135693683411904
    of_each_length = [int(ps.hash_keys(bytes(range(130, 130 + n)), n)) for n in range(101)]
    assert sum(of_each_length) == -28383270026630371374


class Column:
    """Offers its strings as a column of pandas or pyarrow does."""

    def __array__(self, dtype=None, copy=None):
        return np.array(TEXTS, object)


def test_every_container_of_strings_gives_the_keys_of_their_utf8_bytes():
    encoded = [text.encode() for text in TEXTS]
    expected = ps.hash_keys(encoded, seed=3)
    assert expected.dtype == np.int64
    assert len(set(expected)) == len(TEXTS)
    arrays = [np.array(TEXTS, dtype) for dtype in (str, ">U120", object)] + [np.array(encoded)]
    if hasattr(np.dtypes, "StringDType"):
        arrays.append(np.array(TEXTS, np.dtypes.StringDType()))
    for texts in (TEXTS, tuple(TEXTS), list(arrays[0]), Column(), *arrays):
        np.testing.assert_array_equal(ps.hash_keys(texts, seed=3), expected, strict=True)
    for texts in arrays:
        turned, keys = texts.reshape(2, 4).T[::-1], expected.reshape(2, 4).T[::-1]
        for form in (turned, turned.tolist()):
            np.testing.assert_array_equal(ps.hash_keys(form, seed=3), keys, strict=True)
        assert ps.hash_keys(texts[2:3].reshape(()), seed=3).tolist() == expected[2]
    assert ps.hash_keys([]).shape == (0,)
    assert ps.hash_keys(np.empty((2, 0), str)).shape == (2, 0)
    assert ps.hash_keys([["a\0"]]) == ps.hash_keys("a\0") != ps.hash_keys("a")


def test_what_is_not_a_string_is_refused_with_its_place():
    for texts, message in [
        (["a", None], r"texts\[1\] is None; give missing values a string"),
        (np.array([["a", "b"], [np.nan, "c"]], object), r"texts\[1\]\[0\] is nan; give missing"),
        ([7, "a"], r"texts\[0\] is 7$"),
        ([["a", 7.5]], r"texts\[0\]\[1\] is 7.5$"),
        ([["a"], ["b", "c"]], r"texts\[0\] is \['a'\]"),
        (None, "texts is None"),
        (iter(["a"]), "texts is <list_iterat"),
        (np.arange(3), "not int64; integers are keys as they are"),
        (np.ones(3), "not float64$"),
        (["a", "\ud800"], r"texts\[1\] is '\\ud800', which has no UTF-8 form"),
        (np.array(["a", "\udfff"]), r"texts\[1\] .* no UTF-8 form"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            ps.hash_keys(texts)
    with pytest.raises(plait.ArgumentError, match="seed must be an integer"):
        ps.hash_keys(["a"], seed="b")


@on_workers(servers=2)
def test_integers_of_every_type_are_keys(job):
    table = job.table("items", dim=3)
    for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "u8", ">i4", ">i8", ">u8", "q", "Q"):
        limits = np.iinfo(np.dtype(dtype).newbyteorder("="))
        keys = np.array([[limits.min, 5], [limits.max, 6]], dtype).T
        expected = table.pull(
            np.array([[limits.min, (limits.max + 2**63) % 2**64 - 2**63], [5, 6]])
        )
        for form in (keys, keys.tolist(), keys.astype(object)):
            np.testing.assert_array_equal(table.pull(form), expected, strict=True)

    table = counter(job, dim=1)
    table.push([2**64 - 2, -2, 2**63 + 1, np.int8(1)], [[1], [2], [4], [8]])
    table.push(np.array([1], np.int32), [[16]])
    job.step()
    assert table.pull([-2, 1 - 2**63, 1]).tolist() == [[-3], [-4], [-24]]
    assert table.pull(2**64 - 2).tolist() == [-3]
    for keys, message in [
        ([1, 2**64], "not 18446744073709551616"),
        ([-(2**63) - 1], "not -9223372036854775809"),
        ([1, 2.0], r"not 2\.0"),
        ([1, None], "not None"),
        (np.array([True]), "not bool"),
        (["a"], r"hash_keys\(\) turns strings into keys"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            table.pull(keys)
