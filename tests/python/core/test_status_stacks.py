"""`plait status --stacks` groups the ranks by Python stack."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import plait
from live_status import await_status, functions, main_stacks, states, status
from ranks import Job, Latch, assert_released, held_resources

CPP_RANK = """
#include <plait/context.h>
#include <unistd.h>
int main() {
  const plait::Context context;
  pause();
}
"""


def sleeps():
    time.sleep(60)


def spins():
    while True:
        pass


def keeps_the_gil(latch):
    ctypes.PyDLL(None).read(latch, ctypes.create_string_buffer(8), 8)


def innermost(job):
    return {ranks: functions(stack)[-1:] for ranks, stack in main_stacks(job).items()}


def test_the_odd_ranks_stand_out():
    odd_file = "[red]\x1b[2J é\udcff.py"

    def body(world):
        threading.Thread(target=sleeps, name="loader", daemon=True).start()
        if world.rank == 1:
            exec(compile("sleeps()", odd_file, "exec"))
        spins() if world.rank == 2 else world.barrier()

    with Job(5) as job:
        processes = job.start(body)
        expected = {(1,): ["sleeps"], (2,): ["spins"], (0, 3, 4): ["body"]}
        seen = await_status(processes[0], lambda job: innermost(job) == expected, "--stacks")
        processes[2].stop()
        text = status(processes[0], "--stacks")
    assert list(main_stacks(seen))[-1] == (0, 3, 4)
    assert main_stacks(seen)[1,]["frames"][-2]["file"] == "[red]\x1b[2J é\\udcff.py"
    others = [(s["thread"], s["ranks"]) for s in seen["stacks"] if not s["main"]]
    assert others == [("loader", [0, 1, 2, 3, 4])]
    assert "ranks 0, 3, 4, main thread:" in text
    assert f"> {__file__}:" in text
    assert "[red]\\x1b[2J" in text
    assert "rank 2, main thread:\n  No stack: stopped." in text


def test_a_rank_whose_gil_is_held_says_so_and_goes_on():
    release = os.eventfd(0)

    def main():
        before = held_resources()
        with plait.init() as context:
            keeps_the_gil(release)
            context.world.barrier()
        assert_released(before)

    with Job(1) as job:
        process = job.fork(0, main)
        for _ in range(2):
            seen = await_status(process, lambda job: "GIL" in job["stacks"][0]["note"], "--stacks")
        assert states(seen) == ["running"]
        if sys.version_info < (3, 13):
            assert innermost(seen) == {(0,): ["keeps_the_gil"]}
            assert seen["stacks"][0]["frames"][-1]["file"] == __file__
        os.eventfd_write(release, 1)
        job.results()
    os.close(release)


def test_a_deep_stack_keeps_its_inner_frames():
    def descend(depth):
        descend(depth - 1) if depth else sleeps()

    with Job(1) as job:
        (process,) = job.start(lambda _: descend(800))
        seen = await_status(process, lambda job: innermost(job) == {(0,): ["sleeps"]}, "--stacks")
    assert seen["stacks"][0]["omitted"] > 0


def test_a_rank_that_is_still_starting_gives_its_stack():
    with Job(2) as job:
        process = job.fork(0, plait.init)
        await_status(process, lambda job: innermost(job) == {(0,): ["init"]}, "--stacks")


def test_a_cpp_rank_says_that_it_has_no_python_stack(tmp_path):
    program, library = tmp_path / "rank", plait.cmake_dir().parents[1]
    command = ["c++", "-std=c++20", f"-I{library.parent / 'include'}", "-o", program, "-xc++", "-"]
    command += [f"-L{library}", f"-Wl,-rpath,{library}", "-lplait"]
    subprocess.run(command, input=CPP_RANK, text=True, check=True, timeout=300)
    with Job(2) as job:
        process = job.fork(0, lambda: os.execv(program, [program]))
        job.fork(1, lambda: plait.init() and Latch().wait())
        seen = await_status(process, lambda job: states(job) == ["running"] * 2, "--stacks")
    assert main_stacks(seen)[0,]["note"] == "A C++ program has no Python stack."
    assert functions(main_stacks(seen)[1,])
