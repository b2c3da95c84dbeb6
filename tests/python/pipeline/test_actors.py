"""plait.pipeline's graphs of actors on real processes: values, order and failures."""

import collections
import gc
import os
import shutil
import signal
import subprocess
import threading
import time
import weakref
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import plait
from plait.pipeline import Graph, NodeError, Runner
from ranks import (
    HANG_TIMEOUT,
    Job,
    Latch,
    assert_released,
    die,
    eventually,
    held_resources,
    on_ranks,
    run,
)


def number(firing):
    return firing.microbatch


def same(_, value):
    return value


def chain(*functions, buffer=2):
    """A linear graph in which rank r runs `functions[r]`."""
    graph = Graph()
    last = len(functions) - 1
    nodes = [
        (graph.source if rank == 0 else graph.sink if rank == last else graph.compute)(
            f"n{rank}", function, rank=rank
        )
        for rank, function in enumerate(functions)
    ]
    for rank in range(last):
        graph.connect(nodes[rank], nodes[rank + 1], buffer=buffer)
    return graph


def test_the_firing_order_is_what_a_runner_of_fixed_order_does():
    @on_ranks(2)
    def _(world):
        graph, fired = Graph(), []
        out = graph.source("out", lambda _: fired.append("out"), priority=1)
        far = graph.compute("far", lambda *_: fired.append("far"), rank=1)
        back = graph.sink("back", lambda *_: fired.append("back"))
        for producer, consumer in [(out, far), (far, back), (out, back)]:
            graph.connect(producer, consumer)
        Runner(graph, fixed_order=True).step(3)
        assert fired == [node.name for node in graph.firing_order(3) if node.rank == world.rank]
        assert " ".join(fired) == ["out out back out back back", "far far far"][world.rank]
        with pytest.raises(plait.ArgumentError, match="microbatches is -1"):
            graph.firing_order(-1)


def test_fan_out_fan_in_and_an_edge_that_skips_a_stage():
    @on_ranks(3)
    def results(world):
        graph = Graph()
        source = graph.source("source", lambda f: {"x": f.microbatch, "step": f.step})
        square = graph.compute("square", lambda _, x: x * x, rank=1)
        negate = graph.compute("negate", lambda _, x: -x, rank=1, thread=1)
        join = graph.sink("join", lambda f, *values: (f.microbatches, *values), rank=2)
        graph.connect(source, square, select="x")
        graph.connect(source, negate, select="x", buffer=1)
        graph.connect(square, join)
        graph.connect(negate, join)
        graph.connect(source, join, select="step", buffer=3)
        with Runner(graph) as runner:
            return [runner.step(count if world.rank == 0 else None) for count in (5, 0, 1, 40)]

    assert results[0] == results[1] == [{}] * 4
    assert results[2] == [
        {"join": [(count, i * i, -i, step) for i in range(count)]}
        for step, count in enumerate((5, 0, 1, 40))
    ]


Pair = collections.namedtuple("Pair", "left right")


def test_values_reach_another_rank_with_their_shapes_and_types():
    random = np.random.default_rng(0)
    # Around the sizes at which an array stops being inline, is fragmented, and is sent whole.
    sizes = [0, 1, 768, 769, 16384, 16385, 256 << 10, (256 << 10) + 1, 3 << 20]
    values = [random.integers(0, 255, size, np.uint8) for size in sizes] + [
        random.normal(size=(40, 50, 3)).T[::-1, ::2],
        np.broadcast_to(np.arange(3), (500, 3)),
        np.zeros((3, 0, 2), np.complex64),
        np.array(2.5, np.float16),
        np.int16(-3),
        (None, True, 2**70, float("inf"), 1j, 'a "text"\n\0 \udc80 é', b"\0\xff", b""),
        {"k": [np.ones(2, bool), {3: (), (1, 2): []}], "list": ["tensor", "float32", False]},
        "long " * 20000,
        [np.full(1000, i) for i in range(400)],
        Pair(1, [2]),
    ]

    def check(firing, value):
        sent = values[firing.microbatch]
        np.testing.assert_equal(value, sent)
        assert type(value).__name__ == type(sent).__name__
        if isinstance(sent, np.ndarray):
            assert (value.shape, value.dtype) == (sent.shape, sent.dtype)
        return value.right if isinstance(sent, Pair) else None

    graph = chain(lambda firing: values[firing.microbatch], same, check, buffer=None)
    results = run(3, lambda _: Runner(graph).step(len(values)))
    assert results[2]["n2"] == [None] * (len(values) - 1) + [[2]]


def test_a_local_edge_passes_the_object_itself_and_then_releases_it():
    class Thing:
        pass

    @on_ranks(1)
    def _(world):
        alive = weakref.WeakValueDictionary()

        def make(firing):
            assert len(alive) < 3
            alive[firing.microbatch] = thing = Thing()
            return thing

        graph = Graph()
        source = graph.source("make", make, priority=1)
        sink = graph.sink("check", lambda f, thing: (thing is alive[f.microbatch], len(alive)))
        graph.connect(source, sink, buffer=3)
        assert Runner(graph).step(5) == {"check": [(True, n) for n in (3, 3, 3, 2, 1)]}
        assert not alive


def test_a_long_array_arrives_while_its_receiver_computes():
    computing, freed = Latch(), Latch()

    @on_ranks(2)
    def _(world):
        def produce(firing):
            if firing.microbatch == 1:
                computing.wait()
            array = np.ones(8 << 20, np.uint8)
            if firing.microbatch == 1:  # Plait releases it once the receiver has all of it.
                weakref.finalize(array, freed.arrive)
            return array

        def consume(firing, _):
            if firing.microbatch == 0:
                computing.arrive()
                freed.wait()

        stop = threading.Event()

        def call_plait_now_and_then():  # Plait releases Python's arrays only during a call.
            while not stop.wait(0.002):
                world.error()

        thread = threading.Thread(target=call_plait_now_and_then)
        thread.start()
        Runner(chain(produce, consume, buffer=2)).step(2)
        stop.set()
        thread.join()


def test_amplifiers_fire_for_each_group_and_for_the_rest():
    @on_ranks(2)
    def results(world):
        graph = Graph()
        source = graph.source("source", number)
        threes = graph.amplifier("threes", lambda _, a, b: (a, b), every=3, rank=1)
        whole = graph.amplifier("whole", lambda _, groups: groups, every=None)
        double = graph.compute("double", lambda _, x: 2 * x)
        graph.connect(source, threes, buffer=3)
        graph.connect(source, double)
        graph.connect(double, threes, buffer=3)
        graph.connect(threes, whole, buffer=None)
        graph.connect(whole, graph.sink("sink", same))
        runner = Runner(graph)
        return [runner.step(count) for count in (7, 0)]

    groups = [([0, 1, 2], [0, 2, 4]), ([3, 4, 5], [6, 8, 10]), ([6], [12])]
    assert results[0] == [{"sink": [groups]}, {"sink": []}]


def test_a_loop_repeats_for_each_microbatch_until_its_own_end():
    starts = [27, 1, 6, 7, 2, 97, 1]

    def collatz(n):
        return n // 2 if n % 2 == 0 else 3 * n + 1

    @on_ranks(3)
    def results(world):
        graph = Graph()
        source = graph.source("starts", lambda firing: [starts[firing.microbatch]])
        loop = graph.loop("until 1", lambda _, path: path[-1] == 1)
        grow = graph.compute("grow", lambda _, path: [*path, collatz(path[-1])], rank=1)
        count = graph.compute("count", lambda f, p: p if len(p) == f.iteration + 2 else 0, rank=2)
        graph.connect(source, loop)
        graph.connect(loop, grow)
        graph.connect(grow, count)
        graph.connect(count, loop, buffer=3)
        graph.connect(loop, graph.sink("lengths", lambda _, path: len(path), rank=1), buffer=4)
        runner = Runner(graph)
        return [runner.step(count).get("lengths") for count in (7, 0, 2)]

    assert results[1] == [[112, 1, 9, 17, 2, 119, 1], [], [112, 1]]


def test_priorities_and_buffers_decide_the_order():
    @on_ranks(1)
    def _(world):
        def order(buffer, priority):
            log = []
            graph = Graph()
            first = graph.source("F", lambda _: log.append("F"), priority=priority)
            graph.connect(first, graph.sink("B", lambda *_: log.append("B")), buffer=buffer)
            Runner(graph).step(4)
            return "".join(log)

        assert order(None, 1) == "FFFFBBBB"
        assert order(2, 1) == "FFBFBFBB"
        assert order(None, 0) == "FBFBFBFB"


@pytest.mark.parametrize("culprit", range(3))
def test_an_exception_ends_the_step_everywhere_and_the_next_runs(culprit):
    @on_ranks(3)
    def messages(world):
        def function(firing, value=None):
            if (world.rank, firing.step, firing.microbatch) == (culprit, 0, 3):
                raise KeyError("no such thing")
            return np.full(100_000, firing.step) if value is None else value

        runner = Runner(chain(function, function, function))
        with pytest.raises(NodeError) as caught:
            runner.step(20)
        assert (caught.value.node, caught.value.ranks) == (f"n{culprit}", [culprit])
        assert isinstance(caught.value.__cause__, KeyError) == (world.rank == culprit)
        arrays = runner.step(6).get("n2")
        assert world.rank < 2 or [array.sum() for array in arrays] == [100_000] * 6
        return str(caught.value)

    where = f'node "n{culprit}" on rank {culprit} failed at micro-batch 3 of step 0'
    assert messages == [f"plait: {where}: KeyError: 'no such thing'"] * 3


def test_a_value_that_cannot_be_sent_is_named_and_never_pickled():
    bad = [{1, 2}, np.array([object()]), np.array(["a"]), [np.ones(1)] * 4097]
    reasons = ["a set cannot go", "unsupported type object", "unsupported type <U1", "4097 arrays"]

    @on_ranks(2)
    def _(world):
        runner = Runner(chain(lambda firing: bad[firing.step], same))
        for reason in reasons:
            with pytest.raises(NodeError, match=reason):
                runner.step(1)


def test_wrong_and_unequal_counts_fail_one_step_on_all_ranks():
    @on_ranks(3)
    def _(world):
        runner = Runner(chain(number, same, same))
        with pytest.raises(plait.MismatchError, match=r"ranks 0-1: 4\n  rank 2: 5"):
            runner.step(4 + world.rank // 2)
        with pytest.raises(plait.ArgumentError, match="rank 0 refused step 1: it has a source"):
            runner.step()
        with pytest.raises(plait.ArgumentError, match=r"rank 1 refused .* is -1"):
            runner.step(-1 if world.rank == 1 else 3)
        assert runner.step(2) == ({"n2": [0, 1]} if world.rank == 2 else {})


def test_ranks_must_agree_on_the_graph():
    @on_ranks(2)
    def _(world):
        with pytest.raises(plait.MismatchError, match="disagree on a pipeline's nodes"):
            Runner(chain(number, same, buffer=2 + world.rank))
        error = (plait.MismatchError, plait.ArgumentError)[world.rank]
        with pytest.raises(error, match=("rank 1: refused", '"n1" .* has no action')[world.rank]):
            Runner(chain(number, None))
        with pytest.raises(plait.ArgumentError, match='"n2" is placed on rank 2'):
            Runner(chain(number, same, same))


def test_a_buffer_too_small_for_a_whole_step_is_named_before_anything_fires():
    @on_ranks(2)
    def _(world):
        fired = []
        graph = Graph()
        whole = graph.amplifier("optimise", lambda _, values: values, every=None, rank=1)
        graph.connect(graph.source("gradients", fired.append), whole, buffer=4)
        graph.connect(whole, graph.sink("sink", same))
        runner = Runner(graph)
        with pytest.raises(plait.ArgumentError, match='"optimise" waits for 5 messages'):
            runner.step(5)
        assert not fired
        runner.step(4)


@pytest.mark.parametrize("victim", range(3))
def test_a_dead_rank_ends_the_step(victim):
    @on_ranks(3)
    def blamed(world):
        def function(firing, value=None):
            if (world.rank, firing.microbatch) == (victim, 2):
                die()

        runner = Runner(chain(function, function, function))
        for _ in range(2):
            with pytest.raises(plait.PeerError, match=f"rank {victim}") as caught:
                runner.step(10)
        return caught.value.ranks

    assert blamed == [None if rank == victim else [victim] for rank in range(3)]


def test_a_deadline_ends_the_step_and_says_who_waits_for_whom():
    timed_out = Latch()

    @on_ranks(2)
    def _(world):
        runner = Runner(chain(lambda _: timed_out.wait(), same))
        with pytest.raises(plait.TimeoutError) as caught:
            runner.step(3, timeout=0.1 if world.rank == 1 else None)
        timed_out.arrive()
        assert str(caught.value) == (
            "plait: step 0 did not end in 0.1 s: rank 1 waits for rank 0\n"
            '  "n1" waits for a message from "n0"'
        )
        assert caught.value.ranks == [0]
        world.barrier()  # Only the runner is broken.


def test_a_deadline_ends_a_loop_that_never_would():
    @on_ranks(1)
    def _(world):
        graph = Graph()
        loop, body = graph.loop("loop", lambda *_: False), graph.compute("body", same)
        for ends in [(graph.source("in", number), loop), (loop, body), (body, loop)]:
            graph.connect(*ends)
        graph.connect(loop, graph.sink("out", same))
        with pytest.raises(plait.TimeoutError):
            Runner(graph).step(1, timeout=0.05)


def test_ctrl_c_ends_a_wait():
    pids, ended = [], Latch()

    def interrupt(_):
        os.kill(pids[0], signal.SIGINT)
        ended.wait()

    def body(world):
        pid = np.array([os.getpid()])
        world.broadcast(pid, 1)
        pids.append(pid.item())
        graph = Graph()
        start, stuck = graph.source("start", number, rank=1), graph.compute("stuck", same)
        middle = graph.compute("interrupt", lambda _, x: interrupt(x))
        graph.connect(start, stuck)
        graph.connect(stuck, middle)
        graph.connect(middle, graph.sink("end", same, rank=1))
        with pytest.raises(KeyboardInterrupt if world.rank == 1 else plait.PeerError):
            Runner(graph).step(1)
        ended.arrive()

    run(2, body)


def test_a_stalled_step_warns_once():
    stalled, warned = Latch(), Latch()

    def stall(_):
        stalled.arrive()
        warned.wait()

    def body(world):
        runner = Runner(chain(stall, same))
        if world.rank == 1:
            stalled.wait()  # A later message from rank 0 would start a second stall and warning.
        runner.step(1)

    with Job(2, PLAIT_WARN_AFTER=0.1) as job:
        waiter = job.start(body)[1]
        eventually(lambda: '"n1" waits for a message from "n0"' in waiter.output(), "a warning")
        time.sleep(0.4)  # Time for more warnings, which must not come.
        assert waiter.output().count("no node has fired") == 1
        warned.arrive()
        job.results()


def test_a_node_may_wait_for_other_work_of_its_rank():
    @on_ranks(2)
    def _(world):
        def exchange(firing, *_):
            done = threading.Event()
            if firing.microbatch == 3:  # By now the node counts as quick.
                world.barrier(async_op=True).then(lambda _: done.set())
                assert done.wait(HANG_TIMEOUT)

        graph = Graph()
        for rank in range(2):
            source = graph.source(f"source {rank}", exchange, rank=rank)
            graph.connect(source, graph.sink(f"sink {rank}", same, rank=rank))
        Runner(graph).step(5)


def test_a_dropped_runner_leaves_nothing_behind():
    @on_ranks(2)
    def _(world):
        def use():
            graph = chain(number, same)
            other = graph.sink("other", lambda *_: runner, thread=1)  # A cycle through the runner.
            graph.connect(graph.source("second", number, thread=2), other)
            runner = Runner(graph)
            runner.step(3)

        use()
        gc.collect()
        world.barrier()
        before = held_resources()
        for _ in range(3):
            use()
        assert_released(before)
        world.barrier()


def test_a_step_inside_a_step_is_refused():
    @on_ranks(1)
    def _(world):
        graph = Graph()
        graph.connect(graph.source("again", lambda _: runner.step(1)), graph.sink("sink", same))
        runner = Runner(graph)
        with pytest.raises(NodeError, match="already in a step"):
            runner.step(1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.source("", number), "must have 1 to 1024"),
        (lambda g: g.source(3, number), "must be a string"),
        (lambda g: g.source("a", "number"), "needs a function"),
        (lambda g: g.source("a", number, rank=-1), "rank is -1"),
        (lambda g: g.source("a", number, rank=1.0), "rank must be an integer"),
        (lambda g: g.source("a", number, thread=256), "must be 0 to 255"),
        (lambda g: g.source("a", number, priority=2**40), "out of range"),
        (lambda g: g.amplifier("a", same, every=0), "every is 0"),
        (lambda g: g.connect(g.source("a", number), Graph().sink("b", same)), "dangles"),
        (lambda g: g.connect(g.source("a", number), g.sink("b", same), buffer=0), "must deadlock"),
        (lambda g: g.source("a", number) and g.check(), 'output of node "a" dangles'),
    ],
)
def test_bad_graphs_are_refused(build, message):
    with pytest.raises(plait.ArgumentError, match=message):
        build(Graph())


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_names_as_they_are():
    names = ['a "b"]; x -> y [', "back\\slash \\N &amp; <b>é</b> \\"]
    graph = Graph()
    graph.connect(graph.source(names[0], None), graph.sink(names[1], None, rank=1), buffer=7)
    drawn = subprocess.run(
        ["dot", "-Tsvg"], input=graph.to_graphviz().encode(), capture_output=True, check=True
    )
    texts = [each.text for each in ET.fromstring(drawn.stdout).iterfind(".//{*}text")]
    assert sorted(texts) == sorted([*names, "rank 0", "rank 1", "7"])
