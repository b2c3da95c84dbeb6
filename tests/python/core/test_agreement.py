"""Ranks that disagree, and calls that one rank gets wrong."""

import pickle

import numpy as np
import pytest

import plait
from call_sites import line_marked
from hosts.cluster import FORCED_TCP
from ranks import assert_usable, on_ranks


def ones(count=4, dtype=np.float32):
    return np.ones(count, dtype)


def read_only(x):
    x.flags.writeable = False
    return x


# The call of ranks 0 and 1, the call of rank 2, and a text that rank 2's line of the error has.
DISAGREEMENTS = {
    "type": (lambda g, x: g.all_reduce(x), lambda g, x: g.all_reduce(x.view(np.int32)), "int32["),
    "op": (lambda g, x: g.all_reduce(x), lambda g, x: g.all_reduce(x, "max"), "max"),
    "count": (lambda g, x: g.all_reduce(x), lambda g, x: g.all_reduce(x[:2]), "float32[2]"),
    "nothing": (lambda g, x: g.all_reduce(x), lambda g, x: g.all_reduce(x[:0]), "float32[0]"),
    "call": (lambda g, x: g.all_reduce(x), lambda g, x: g.broadcast(x, 2), "broadcast("),
    "barrier": (lambda g, x: g.broadcast(x, 0), lambda g, x: g.barrier(), "barrier"),
    "root": (lambda g, x: g.broadcast(x, 0), lambda g, x: g.broadcast(x, 2), "root"),
    "reduce": (lambda g, x: g.reduce(x, 0), lambda g, x: g.reduce(x, 1), "root"),
    "split": (lambda g, x: g.all_reduce(x), lambda g, x: g.split(0), "split"),
    "all_gather": (
        lambda g, x: g.all_gather(x, ones(len(x) // 3)),
        lambda g, x: g.all_gather(x[:3], ones(1)),
        "all_gather(",
    ),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_every_rank_raises_the_same_error_and_nothing_is_touched(case):
    usual, odd, clue = DISAGREEMENTS[case]

    @on_ranks(3)
    def messages(world):
        seen = []
        for count in (6, 3000, 900_000):
            for empty in (np.empty, plait.init().empty):
                x = empty(count, np.float32)
                x[:] = world.rank + 1
                with pytest.raises(plait.MismatchError) as caught:
                    (odd if world.rank == 2 else usual)(world, x)
                assert (x == world.rank + 1).all()
                assert world.error() is None
                assert_usable(world)
                seen.append(str(caught.value))
        return seen

    assert messages[0] == messages[1] == messages[2]
    for message in messages[0]:
        title, first, second = message.splitlines()[:3]
        assert title.startswith("plait: ranks disagree on collective #")
        assert title.endswith('of group "world"')
        assert first.startswith("  ranks 0-1: ")
        assert second.startswith("  rank 2: ")
        assert clue in second


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["one host", "two hosts"])
def test_the_message_gives_each_call_and_its_line(variables):
    @on_ranks(2, **variables)
    def _(world):
        with pytest.raises(plait.MismatchError) as caught:  # noqa: PT012
            if world.rank == 0:
                world.all_reduce(ones(4))  # short
            else:
                world.all_reduce(ones(8))  # long
        _, first, second = str(caught.value).splitlines()[:3]
        assert "rank 0: all_reduce(float32[4], sum)" in first
        assert "rank 1: all_reduce(float32[8], sum)" in second
        assert line_marked("short") in first
        assert line_marked("long") in second


def test_uneven_parts_must_agree_in_every_count():
    @on_ranks(3)
    def _(world):
        odd = world.rank == 2
        out = np.zeros(6, np.float32)
        counts = [2, 1, 3] if odd else [1, 2, 3]
        for call in (
            lambda: world.all_gather(out, ones(counts[world.rank]), counts=counts),
            lambda: world.reduce_scatter(out[: counts[world.rank]], ones(6), counts=counts),
            lambda: world.all_to_all(out, ones(6), input_counts=[1, 3, 2] if odd else None),
            lambda: world.gather(out if world.rank == 0 else None, ones(3 if odd else 2), 0),
            lambda: world.scatter(out[: 3 if odd else 2], ones(6) if world.rank == 0 else None, 0),
        ):
            with pytest.raises(plait.MismatchError, match="rank 2"):
                call()
            assert not out.any()
        assert_usable(world)


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["one host", "six hosts"])
def test_the_message_lists_the_first_parts_that_do_not_fit(variables):
    @on_ranks(6, **variables)
    def _(world):
        def count_mismatches(wrong):
            """Each (sender, receiver) in `wrong` has one element too many."""
            counts = [1 + ((world.rank, to) in wrong) for to in range(6)]
            with pytest.raises(plait.MismatchError) as caught:
                world.all_to_all(ones(6), ones(sum(counts)), input_counts=counts)
            lines = [line.strip() for line in str(caught.value).splitlines()]
            return [line for line in lines if "expects" in line or "such parts" in line]

        def listed(pairs):
            return [f"rank {a} sends 2 elements to rank {b}, which expects 1" for a, b in pairs]

        assert count_mismatches([(5, 0)]) == listed([(5, 0)])
        few_senders = [(1, 0), (1, 2), (1, 5), (4, 1), (4, 3), (4, 5)]
        assert count_mismatches(few_senders) == [*listed(few_senders[:4]), "and 2 more such parts"]
        ring = [(rank, (rank + 1) % 6) for rank in range(6)]
        assert count_mismatches(ring) == [*listed(ring[:4]), "and at least 2 more such parts"]
        assert_usable(world)


def test_a_mismatch_fails_only_its_own_async_call():
    @on_ranks(2)
    def _(world):
        arrays = [ones(), ones(4 + world.rank), ones()]
        first, second, third = (world.all_reduce(x, async_op=True) for x in arrays)
        third.wait()
        first.wait()
        with pytest.raises(plait.MismatchError):
            second.wait()
        assert isinstance(second.error(), plait.MismatchError)
        assert [x[0] for x in arrays] == [2, 1, 2]


@pytest.mark.parametrize("count", [2, 500_000])
@pytest.mark.parametrize("peer", [0, None])
def test_a_send_that_does_not_fit_fails_on_both_ends(count, peer):
    @on_ranks(2)
    def _(world):
        for x in (np.zeros(count, np.int32), np.zeros(count + 1, np.float32)):
            with pytest.raises(plait.MismatchError) as caught:
                world.recv(x, peer) if world.rank else world.send(ones(count), 1)
            assert f"float32[{count}]" in str(caught.value)
            assert f"{x.dtype}[{len(x)}]" in str(caught.value)
            assert not x.any()
        x = ones(count) * (1 - world.rank)
        world.recv(x, peer) if world.rank else world.send(x, 1)
        assert x.all()


def overlapping(call):
    x = ones(8)
    return call(x, x[1:5])


# A wrong call in a group of two, and what its error must say.
WRONG_CALLS = [
    (lambda g: g.all_reduce([1.0]), "data must be a NumPy, torch or DLPack array, not list"),
    (lambda g: g.all_reduce(None), "not NoneType"),
    (lambda g: g.all_reduce(ones(dtype=">f4")), "byte order"),
    (lambda g: g.all_reduce(ones(dtype=object)), "unsupported type object"),
    (lambda g: g.all_reduce(ones(dtype="M8[s]")), "unsupported type datetime64"),
    (lambda g: g.all_reduce(ones(dtype=np.longdouble)), "unsupported type"),
    (lambda g: g.all_reduce(read_only(ones())), "read-only"),
    (lambda g: g.all_reduce(np.lib.stride_tricks.as_strided(ones(), (4,), (0,))), "overlap"),
    (lambda g: g.all_reduce(ones(), "mean"), "op must be one of sum, avg, .*, not 'mean'"),
    (lambda g: g.all_reduce(ones(), max), "op must be"),
    (lambda g: g.all_reduce(ones(), "band"), "band.*float32|float32.*band"),
    (lambda g: g.all_reduce(ones(dtype="c8"), "max"), "max.*complex64|complex64.*max"),
    (lambda g: g.all_reduce(ones(), factor=2), "factor needs op='premul_sum'"),
    (lambda g: g.all_reduce(ones(), "premul_sum", factor="2"), "factor must be a number"),
    (lambda g: g.all_reduce(ones(), timeout="soon"), "timeout must be"),
    (lambda g: g.all_reduce(ones(), timeout=-1), "timeout must be"),
    (lambda g: g.all_reduce(ones(), timeout=float("nan")), "timeout must be"),
    (lambda g: g.all_reduce(ones(), key=3), "key must be a string"),
    (lambda g: g.all_reduce(ones(), key=""), "key must be a string that is not empty"),
    (lambda g: g.all_reduce("x", async_op=True), "not str"),
    (lambda g: g.broadcast(ones(), 2), "root"),
    (lambda g: g.broadcast(ones(), -1), "root"),
    (lambda g: g.broadcast(ones(), 2**32), "root is out of range"),
    (lambda g: g.broadcast(ones(), 0.0), "root must be an integer, not 0.0"),
    (lambda g: g.broadcast(ones()), "needs a root"),
    (lambda g: g.broadcast(ones(), 0, is_source=True), "root or is_source"),
    (lambda g: g.broadcast(read_only(ones()), 0), "read-only"),
    (lambda g: g.reduce(ones(), 7), "root"),
    (lambda g: g.all_gather(ones(7), ones()), "output"),
    (lambda g: g.all_gather(ones(8), ones(3)), "input|output"),
    (lambda g: g.all_gather(None, ones()), "output"),
    (lambda g: g.all_gather([ones()], ones()), "output"),
    (lambda g: g.all_gather([ones(), 3], ones()), r"output\[1\] must be"),
    (lambda g: g.all_gather([ones(), ones(dtype="i4")], ones()), "int32"),
    (lambda g: g.all_gather([ones()] * 2, ones()), "overlap"),
    (lambda g: g.all_gather(read_only(ones(8)), ones()), "read-only"),
    (lambda g: g.all_gather(ones(8), ones(), counts=[3, 4]), "counts"),
    (lambda g: g.all_gather(ones(8), ones(), counts=[8]), "counts"),
    (lambda g: g.all_gather(ones(8), ones(), counts=[]), "counts"),
    (lambda g: g.all_gather(ones(8), ones(), counts=[-1, 9]), r"counts\[0\] is out of range"),
    (lambda g: g.all_gather(ones(8), ones(), counts=4), "counts must be a sequence"),
    (lambda g: g.all_gather([ones(), ones()], ones(), counts=[4, 4]), "counts cuts one array"),
    (lambda g: overlapping(g.all_gather), "overlap"),
    (lambda g: overlapping(lambda whole, part: g.reduce_scatter(part, whole)), "overlap"),
    (lambda g: overlapping(lambda whole, _: g.all_to_all(whole, whole)), "overlap"),
    (lambda g: g.gather(None, ones(), 1), "output"),
    (lambda g: g.scatter(ones(), None, 1), "input"),
    (lambda g: g.split("red"), "color must be an integer"),
]


def test_a_refused_call_names_its_cause_and_fails_on_the_peers():
    @on_ranks(2)
    def _(world):
        for index, (call, cause) in enumerate(WRONG_CALLS):
            print("case", index)
            x = ones()
            with pytest.raises(plait.Error, match=cause) as caught:
                call(world) if world.rank == 1 else world.all_reduce(x)
            assert caught.type is (plait.ArgumentError if world.rank == 1 else plait.MismatchError)
            assert world.rank == 1 or "rank 1" in str(caught.value)
            assert (x == 1).all()
            assert_usable(world)
        assert world.sequence_number == 2 * len(WRONG_CALLS)


def test_a_call_that_all_ranks_refuse_leaves_the_group_usable():
    @on_ranks(3)
    def _(world):
        for _ in range(20):
            with pytest.raises(ValueError, match="op must be"):
                world.all_reduce(ones(), "mean")
        assert_usable(world)


def test_a_refused_send_or_receive_fails_its_partner():
    @on_ranks(2)
    def _(world):
        with pytest.raises(
            plait.MismatchError if world.rank else plait.ArgumentError, match="list"
        ):
            world.recv(ones(), 0, tag=3) if world.rank else world.send([1], 1, tag=3)
        with pytest.raises(
            plait.ArgumentError if world.rank else plait.MismatchError, match="read"
        ):
            world.recv(read_only(ones()), 0) if world.rank else world.send(ones(), 1)
        assert_usable(world)


def test_wrong_arguments_that_concern_no_peer():
    @on_ranks(2)
    def _(world):
        context, me, work = plait.init(), world.rank, world.barrier(async_op=True)
        for call, cause in [
            (lambda: world.send(ones(), 2), "peer"),
            (lambda: world.send(ones(), None), "peer must be an integer"),
            (lambda: world.recv(ones(), 2), "peer"),
            (lambda: world.recv(ones(), -1), "peer"),
            (lambda: world.subgroup([]), "rank"),
            (lambda: world.subgroup([me, me]), f"rank {me}"),
            (lambda: world.subgroup([me, 2]), "rank 2"),
            (lambda: world.subgroup([1 - me]), "rank"),
            (lambda: world.subgroup(2), "ranks must be a sequence"),
            (lambda: world.subgroup([me], name=5), "name must be a string"),
            (lambda: world.shrink([5]), "rank 5"),
            (lambda: setattr(world, "timeout", -1), "timeout"),
            (lambda: setattr(world, "timeout", None), "timeout"),
            (lambda: work.wait("long"), "timeout"),
            (lambda: work.wait_for(-1), "duration"),
            (lambda: work.then(None), "callable"),
            (lambda: context.empty((2, -1), "float32"), "shape"),
            (lambda: context.empty(2.5, "float32"), "shape"),
            (lambda: context.empty((2**40, 2**40), "float32"), "shape"),
            (lambda: context.empty(2, "float33"), "dtype"),
            (lambda: context.empty(2, object), "dtype"),
        ]:
            with pytest.raises(plait.ArgumentError, match=cause):
                call()
        assert_usable(world)


@pytest.mark.parametrize("name", [name for name in plait.__all__ if name.endswith("Error")])
def test_errors_are_runtime_errors_that_survive_pickling(name):
    copy = pickle.loads(pickle.dumps(getattr(plait, name)("plait: text", [1, 3])))
    assert (type(copy), str(copy), copy.ranks) == (getattr(plait, name), "plait: text", [1, 3])
    assert isinstance(copy, plait.Error)
    assert isinstance(copy, RuntimeError)
    assert isinstance(copy, ValueError) == (name == "ArgumentError")
