"""The trace of a job that has not ended: `plait status --trace`, and SIGTERM."""

import ctypes
import json
import os
import signal
import time
from collections import Counter

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from hosts.mock_libraries import build_library
from live_status import await_status, run_status, spans, states, status
from ranks import Job, Latch, assert_released, eventually, held_resources, on_ranks

# A handler that calls the one that it has replaced, as crash reporters do.
CHAINING_HANDLER = """
#include <signal.h>
static struct sigaction before;
extern "C" { volatile int calls = 0; }
extern "C" void chain(int number, siginfo_t* info, void* context) {
  calls = calls + 1;
  if (before.sa_handler != SIG_DFL) before.sa_sigaction(number, info, context);
}
extern "C" void install() {
  struct sigaction action = {};
  action.sa_sigaction = chain;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTERM, &action, &before);
}
"""


def barriers_by_rank(path):
    return Counter(span["pid"] for span in spans(path, "barrier"))


def stick_in_c():
    """Never returns, keeps the GIL, and runs no handler of Python's."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def handler_of(number=signal.SIGTERM):
    """The address of the handler that the kernel has."""
    action = (ctypes.c_size_t * 32)()
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[0]


def has_waited(job):
    return any(wait["missing"] == [1] for wait in job["ranks"][0]["waits"])


def test_a_trace_of_a_live_job_leaves_the_final_one_whole(tmp_path):
    final, live, go_on = tmp_path / "final", tmp_path / "live", Latch()

    def body(world):
        for _ in range(3000):  # Several pages.
            world.barrier()
        if world.rank == 1:
            go_on.wait()
        world.all_reduce(np.ones(3))

    def in_all_reduce(job):
        return has_waited(job) and "all_reduce" in job["ranks"][0]["waits"][0]["call"]

    with Job(2, PLAIT_TRACE=final) as job:
        first, _ = job.start(body)
        await_status(first, in_all_reduce)
        assert "2 of 2 ranks" in status(first, "--trace", live)
        assert "the job itself writes" in run_status(first, "--trace", final).stderr
        assert "cannot write" in run_status(first, "--trace", tmp_path / "no/file").stderr
        go_on.arrive()
        job.results()
    assert barriers_by_rank(live) == barriers_by_rank(final) == {0: 3000, 1: 3000}
    assert any("all_reduce" in span["args"]["detail"] for span in spans(live, "wait for rank 1"))
    tracks = [e["tid"] for e in json.loads(live.read_text()) if e["name"] == "thread_name"]
    assert len(tracks) == len(set(tracks))
    assert "waits in progress" not in final.read_text()


def test_a_job_without_tracing_says_how_to_turn_it_on(tmp_path):
    with Job(1) as job:
        (process,) = job.start(lambda _: Latch().wait())
        await_status(process, lambda job: states(job) == ["running"])
        result = run_status(process, "--trace", tmp_path / "live")
    assert result.returncode == 2
    assert "tracing off; start it with PLAIT_TRACE=FILE" in result.stderr
    assert not (tmp_path / "live").exists()


def test_sigterm_leaves_the_trace_with_the_waits_in_progress(tmp_path):
    def body(world):
        world.barrier()
        stick_in_c() if world.rank == 1 else world.all_reduce(np.ones(3))

    with Job(2, PLAIT_TRACE=tmp_path / "trace") as job:
        processes = job.start(body)
        await_status(processes[0], lambda job: has_waited(job) and "all_reduce" in str(job))
        for process in processes:
            process.send(signal.SIGTERM)
            eventually(process.ended, "the end")
            assert process.exit_code == -signal.SIGTERM
    assert barriers_by_rank(tmp_path / "trace") == {0: 1, 1: 1}
    waits = spans(tmp_path / "trace", "wait for rank 1")
    assert any("all_reduce" in wait["args"]["detail"] for wait in waits)


@pytest.mark.parametrize("attempt", range(4))
def test_sigterm_may_interrupt_a_thread_that_holds_the_loops_lock(tmp_path, attempt):
    busy = Latch(2)

    def body(world):
        def keep_busy():
            data = np.ones(1 << 18)
            while True:
                world.broadcast(data, attempt % 2)

        world.barrier()
        busy.arrive(world.rank)
        with pytest.raises(plait.PeerError):
            keep_busy()

    with Job(2, **FORCED_TCP, PLAIT_TRACE=tmp_path / "trace") as job:
        first, second = job.start(body)
        busy.wait()
        time.sleep(0.05)
        first.send(signal.SIGTERM)
        second.result()
        eventually(first.ended, "the end")
        assert first.exit_code == -signal.SIGTERM
    assert barriers_by_rank(tmp_path / "trace") == {0: 1, 1: 1}


@pytest.mark.parametrize("before_init", [True, False])
@pytest.mark.parametrize("is_stuck", [True, False])
def test_the_programs_own_handler_still_runs(tmp_path, before_init, is_stuck):
    path, ready = tmp_path / "trace", Latch()

    def main():
        calls = []
        if not before_init:
            plait.init()
        signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
        pythons = handler_of(signal.SIGINT)
        with plait.init() as context:
            context.world.barrier()
            eventually(lambda: handler_of() != pythons, "Plait's handler")
            ready.arrive()
            stick_in_c() if is_stuck else eventually(lambda: calls, "the handler")
            context.world.barrier()
        assert handler_of() == pythons
        return len(calls)

    with Job(1, PLAIT_TRACE=path) as job:
        process = job.fork(0, main)
        ready.wait()
        process.send(signal.SIGTERM)
        if is_stuck:
            eventually(
                lambda: "barrier" in (t := path.read_text()) and t.endswith("]\n"), "a trace"
            )
            assert not process.ended()
        else:
            assert process.result() == 1
    assert barriers_by_rank(path) == {0: 1 if is_stuck else 2}


def test_a_handler_that_calls_the_one_before_it_runs_once(tmp_path):
    path = build_library(tmp_path / "libhandler.so", CHAINING_HANDLER)

    @on_ranks(1, PLAIT_TRACE=tmp_path / "trace")
    def calls(world):
        library = ctypes.CDLL(path)
        own = ctypes.cast(library.chain, ctypes.c_void_p).value
        library.install()
        eventually(lambda: handler_of() != own, "Plait to put its handler in front again")
        world.barrier()
        signal.raise_signal(signal.SIGTERM)
        assert barriers_by_rank(tmp_path / "trace") == {0: 1}
        return ctypes.c_int.in_dll(library, "calls").value

    assert calls == [1]


def test_a_forked_child_dies_of_sigterm_and_writes_nothing(tmp_path):
    @on_ranks(1, PLAIT_TRACE=tmp_path / "trace")
    def _(world):
        world.barrier()
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        assert (tmp_path / "trace").read_text() == ""


@pytest.mark.parametrize("traces", [True, False])
@pytest.mark.parametrize("action", [signal.SIG_DFL, signal.SIG_IGN])
def test_only_a_traced_job_has_a_handler_and_only_while_it_is_open(tmp_path, traces, action):
    def main():
        signal.signal(signal.SIGTERM, action)
        before = held_resources()
        with plait.init():
            assert (handler_of() != action) == (traces and action == signal.SIG_DFL)
        assert handler_of() == action
        assert_released(before)

    with Job(1, PLAIT_TRACE=tmp_path / "trace" if traces else None) as job:
        job.fork(0, main).result()
