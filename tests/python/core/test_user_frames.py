"""Which of a thread's Python frames counts as the call site."""

import ctypes
import gc
import os
import sys
import sysconfig
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest

import plait
from call_sites import line_marked, sites_in
from ranks import HANG_TIMEOUT, on_ranks, run, run_command

# A program whose `main()` prints its own call site, which is line 6.
PROGRAM = """\
import numpy as np, plait
def main():
    with plait.init() as context:
        work = context.world.recv(np.ones(2), 0, async_op=True)
        try:
            context.world.send(np.ones(1), 0)
        except plait.MismatchError as error:
            print(error)
"""


def wrapper_in(file, **variables):
    """A function that calls its argument, at line 1 of `file`."""
    return eval(compile("lambda call: call()", file, "eval"), variables)


def site_through(world, *wrappers):
    """The site of a send that the `wrappers` make, outermost first."""
    call = partial(world.send, np.ones(1), 0)
    for wrapper in reversed(wrappers):
        call = partial(wrapper, call)
    world.recv(np.ones(2), 0, async_op=True)
    with pytest.raises(plait.MismatchError) as raised:
        call()  # outermost
    return sites_in(raised.value)[0]


def test_frames_of_libraries_and_generated_code_are_passed_over():
    libraries = [
        wrapper_in("/venv/lib/python3/site-packages/trainer/loop.py"),
        wrapper_in("/usr/lib/python3/dist-packages/trainer.py"),
        wrapper_in(f"{sysconfig.get_path('stdlib')}/contextlib.py"),
        wrapper_in("<frozen runpy>"),
        wrapper_in("<eval_with_key>.3"),
        wrapper_in("<string>", __file__="/venv/site-packages/decorator.py"),
        wrapper_in("/cache/c4/c4x.py", __name__="torch._inductor.runtime.compile_tasks.c4x"),
        wrapper_in("/checkout/torch/distributed/utils.py", __name__="torch.distributed.utils"),
        wrapper_in("/checkout/plait/__main__.py", __name__="__main__", __package__="plait"),
    ]

    @on_ranks(1)
    def _(world):
        for _ in range(2):  # The second time from the cache.
            assert site_through(world, *libraries) == line_marked("outermost")
            assert site_through(world, wrapper_in("/a/model.py"), *libraries) == "/a/model.py:1"


@pytest.mark.parametrize(
    "file",
    ["<string>", "<stdin>", "<python-input-3>", "<ipython-input-1-ab>", "/tmp/ipykernel_7/12.py",
     "/home/torch/plait/train.py", "/home/é€😀/train.py"],
)  # fmt: skip
def test_the_users_code_may_have_any_name(file):
    assert run(1, lambda world: site_through(world, wrapper_in(file))) == [f"{file}:1"]


def test_a_name_that_is_not_utf8_is_escaped_and_a_long_one_loses_its_start():
    @on_ranks(1)
    def _(world):
        assert site_through(world, wrapper_in(os.fsdecode(b"/caf\xe9.py"))) == r"/caf\udce9.py:1"
        site = site_through(world, wrapper_in("/€€" * 100_000 + "/a.py"))
        assert site.startswith("...")
        assert site.endswith("€/a.py:1")


@pytest.mark.parametrize("start", ["command", "multiprocessing"])
def test_an_installed_program_names_its_own_innermost_line(tmp_path, start):
    program, command = tmp_path / "site-packages/program.py", tmp_path / "bin/program"
    program.parent.mkdir()
    command.parent.mkdir()
    program.write_text(PROGRAM)
    spawn = "multiprocessing.get_context('spawn').Process(target=program.main).start()"
    call = "program.main()" if start == "command" else spawn
    command.write_text(f"import multiprocessing, program\nif __name__ == '__main__': {call}")
    _, output = run_command(sys.executable, command, PYTHONPATH=program.parent)
    assert sites_in(output)[0] == f"{program}:6"


def test_old_code_is_released_and_new_code_in_its_place_is_not_mistaken_for_it():
    @on_ranks(1)
    def _(world):
        first = wrapper_in("/first.py")
        site_through(world, first)
        code = weakref.ref(first.__code__)
        del first
        for number in range(10_000):
            assert site_through(world, wrapper_in(f"/{number}.py")) == f"/{number}.py:1"
        gc.collect()
        assert code() is None


def test_a_known_line_is_found_while_another_thread_holds_the_gil():
    has_error = os.eventfd(0)
    with_gil = ctypes.PyDLL(None)
    calling = threading.Event()

    def disagree_twice(world):
        for second in (False, True):
            if second:
                calling.set()
            if second and world.rank == 1:
                time.sleep(0.1)  # Rank 0's main thread has the GIL by then.
            with pytest.raises(plait.MismatchError) as raised:
                world.all_reduce(np.ones(1 + world.rank))
        return sites_in(raised.value)

    @on_ranks(2)
    def _(world):
        if world.rank == 1:
            assert len(disagree_twice(world)) == 2
            return os.eventfd_write(has_error, 1)
        sys.setswitchinterval(HANG_TIMEOUT)  # So the caller keeps the GIL until it is in Plait.
        caller = threading.Thread(target=disagree_twice, args=[world])
        caller.start()
        calling.wait()
        with_gil.read(has_error, ctypes.create_string_buffer(8), 8)
        return caller.join()

    os.close(has_error)


def test_daemon_threads_may_make_calls_while_the_interpreter_exits():
    program = """if True:
        import threading, time, numpy as np, plait
        def forever(group):
            while True:
                exec("group.barrier(key='k', async_op=True).wait()")
        for _ in range(3):
            threading.Thread(target=forever, args=[plait.init().world], daemon=True).start()
        time.sleep(0.1)"""
    run_command(sys.executable, "-c", program)
