"""The codec for values, as pipelines use it and as the controller does (`simplify`)."""

import collections
import enum

import numpy as np
import pytest

import plait
from plait._values import decode, encode

Pair = collections.namedtuple("Pair", "left right")
Level = enum.IntEnum("Level", "LOW HIGH")
Colour = enum.Enum("Colour", {"RED": "red"}, type=str)


class Subarray(np.ndarray):
    pass


def round_trip(value, simplify):
    note, arrays = encode(value, simplify)
    arrays = [
        np.array(each.detach().numpy() if hasattr(each, "detach") else each) for each in arrays
    ]
    return decode(note, [(each.reshape(-1).view(np.uint8), each.shape) for each in arrays])


@pytest.mark.parametrize("simplify", [False, True])
def test_built_in_values_keep_their_types(simplify):
    values = [None, True, 2**70, -(10**5000), 1.5, 1j, "é", b"\xff", (), [[]], {(1,): {}}]
    values += [np.float64(2), np.bool_(True)]
    for value in values:
        result = round_trip(value, simplify)
        assert type(result) is type(value)
        assert result == value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Level.HIGH, 2),
        (Colour.RED, "red"),
        (np.str_("a"), "a"),
        (np.bytes_(b"a"), b"a"),
        (bytearray(b"a"), b"a"),
        (np.ones(1).view(Subarray), np.ones(1)),
    ],
)
def test_only_simplifying_takes_other_subclasses(value, expected):
    result = round_trip(value, simplify=True)
    assert (type(result), result) == (type(expected), expected)
    with pytest.raises(TypeError, match=f"a {type(value).__name__} cannot go to another rank"):
        encode(value)


def test_simplifying_drops_field_names_and_autograd():
    torch = pytest.importorskip("torch")
    value = [Pair(1, 2), torch.Size([3]), torch.nn.Parameter(torch.ones(2))]
    pair, size, tensor = round_trip(value, simplify=False)
    assert (pair.right, type(size), tensor.requires_grad) == (2, torch.Size, True)
    pair, size, tensor = round_trip(value, simplify=True)
    assert (type(pair), type(size), tensor.requires_grad) == (tuple, tuple, False)


@pytest.mark.parametrize("simplify", [False, True])
def test_what_cannot_be_sent_is_named(simplify):
    with pytest.raises(plait.ArgumentError if simplify else TypeError, match="a MaskedArray"):
        encode([np.ma.ones(1)], simplify)
    cycle = []
    cycle.append(cycle)
    with pytest.raises(plait.ArgumentError, match="contains itself"):
        encode(cycle, simplify)


@pytest.mark.parametrize("note", [b'["pickle","x"]', b'["array","object"]'])
def test_an_unknown_note_is_refused(note):
    with pytest.raises(plait.Error, match="received"):
        decode(note, [(np.zeros(8, np.uint8), [1])])
