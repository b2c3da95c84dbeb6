"""plait.Engine in one process: dependencies between instructions, failures and back-pressure."""

import gc
import queue
import random
import subprocess
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest

import plait
from ranks import HANG_TIMEOUT, eventually


@pytest.fixture
def engine():
    engine = plait.Engine(plait.Pool(2))
    yield engine
    engine.shutdown()


def fail():
    raise ValueError("bad batch")


def mix(to, source, salt):
    to[:] = to * 3 + source.sum() + salt


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_equals_its_serial_run(engine, seed):
    rng = random.Random(seed)
    streams = [None, engine.make_stream("a"), engine.make_stream("b", ordered=False)]
    actual, expected = np.arange(96, dtype=np.uint32), np.arange(96, dtype=np.uint32)

    def view():
        start, step = rng.randrange(72), rng.choice([1, 1, 3])
        return slice(start, start + 8 * step, step)

    for salt in range(400):
        to, source, stream = view(), view(), rng.choice(streams)
        if rng.random() < 0.3:
            engine.copy(actual[to], actual[source], stream=stream)
            expected[to] = expected[source].copy()
        else:
            body = partial(mix, actual[to], actual[source], np.uint32(salt))
            engine.submit(body, reads=[actual[source]], writes=actual[to], stream=stream)
            mix(expected[to], expected[source], np.uint32(salt))
    engine.wait()
    assert actual.tolist() == expected.tolist()


def test_reads_run_together(engine):
    x = np.zeros(1)
    barrier = threading.Barrier(2, timeout=HANG_TIMEOUT)
    engine.submit_all(plait.Instruction(barrier.wait, reads=x) for _ in range(2))
    engine.wait()
    assert not barrier.broken


def test_a_failure_skips_its_dependants_and_spares_the_rest(engine):
    x, y = np.zeros(1), np.zeros(1)
    ran = []
    engine.submit(fail, writes=x)
    engine.submit(lambda: ran.append("dependant"), reads=x)
    engine.submit(lambda: ran.append("other"), writes=y)
    engine.submit_after_all(lambda: ran.append("last"))
    with pytest.raises(plait.InstructionError, match="1 failed and 1 skipped") as raised:
        engine.wait()
    assert ran == ["other", "last"]
    assert raised.value.instruction == "fail"
    assert raised.value.__cause__.__traceback__.tb_frame.f_code is fail.__code__
    engine.submit(lambda: ran.append("again"), reads=x)
    engine.wait()
    assert ran[-1] == "again"


def test_an_instruction_ends_later_and_a_stall_names_it(engine):
    x = np.zeros(1)
    tokens = queue.Queue()
    engine.submit(start=tokens.put, writes=x, name="load")
    engine.submit(partial(x.fill, 7), writes=x, name="use")
    done = tokens.get(timeout=HANG_TIMEOUT)
    with pytest.raises(plait.TimeoutError, match=r'"use".* waits for memory used by .*"load"'):
        engine.wait(timeout=0)
    threading.Thread(target=done).start()
    engine.wait()
    assert x[0] == 7
    assert engine.stall_report() == ""


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (lambda done: done(OSError("disk")), "OSError: disk"),
        (lambda done: fail(), "bad batch"),
        (lambda done: None, "dropped without being called"),
    ],
)
def test_a_start_body_fails(engine, start, cause):
    engine.submit(start=start)
    with pytest.raises(plait.InstructionError, match=cause):
        engine.wait()


def test_submit_blocks_at_the_high_water_mark():
    submitted, ahead = [0], []
    with plait.Engine(high_water=8, low_water=4) as engine:
        stream = engine.make_stream("main")
        for index in range(200):
            engine.submit(lambda index=index: ahead.append(submitted[0] - index), stream=stream)
            submitted[0] += 1
    assert len(ahead) == 200
    assert max(ahead) <= 8


def test_arrays_live_as_long_as_their_instruction(engine):
    x = np.zeros(4)
    alive = weakref.ref(x)
    gate = threading.Event()
    engine.submit(gate.wait, writes=x)
    del x
    gc.collect()
    assert alive() is not None
    gate.set()
    engine.wait()
    eventually(lambda: engine.wait() or alive() is None, "the array to be freed")


def test_a_list_with_a_wrong_instruction_submits_none(engine):
    ran = []
    with pytest.raises(plait.ArgumentError, match=r"reads\[0\] must be a NumPy"):
        engine.submit_all(
            [plait.Instruction(lambda: ran.append(1)), plait.Instruction(print, reads=["x"])]
        )
    engine.wait()
    assert ran == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.submit(), "exactly one of run and start"),
        (lambda e: e.submit(3), "run must be callable"),
        (lambda e: e.submit(print, stream="main"), "stream must come from make_stream"),
        (lambda e: e.submit(print, name=3), "name must be a string"),
        (lambda e: e.submit(print, stream=plait.Engine().make_stream("s")), "another engine"),
        (lambda e: e.submit_all([print]), "takes plait.Instruction"),
        (lambda e: e.copy(np.zeros(2), np.zeros(3)), r"to is float64\[2\], but from is"),
        (lambda e: e.copy(b"ab", b"cd"), "read-only"),
        (lambda e: e.wait(-1), "timeout must be"),
        (lambda e: plait.Engine(high_water=4, low_water=4), "must be less than high_water"),
    ],
)
def test_wrong_arguments(engine, call, cause):
    with pytest.raises(plait.ArgumentError, match=cause):
        call(engine)


def test_pending_instructions_run_before_the_interpreter_exits():
    code = """
import plait, time
for engine in (plait.Engine(), plait.init().engine):
    engine.submit(lambda: (time.sleep(0.02), print("ran", flush=True)))
    engine.submit(start=lambda done, kept=[]: kept.append(done))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.count("ran"), done.stderr) == (0, 2, "")
