"""Callbacks that block, and waits for the engine."""

import threading
import time

import numpy as np

from live_status import await_status
from ranks import HANG_TIMEOUT, Job, Latch, eventually, init, on_ranks


def attach_two(world, attached, first, second):
    """Makes `first` and `second` the callbacks of two barriers in a row, on rank 0."""
    if world.rank == 1:
        attached.wait()
    works = [world.barrier(async_op=True) for _ in range(2)]
    if world.rank == 0:
        works[0].then(lambda _: first())
        works[1].then(lambda _: second())
        attached.arrive()
    works[1].wait()


def test_a_callback_that_waits_for_a_message_keeps_its_order():
    attached = Latch()

    @on_ranks(2)
    def _(world):
        a, b = np.array([1]), np.array([100])

        def first():
            world.recv(np.zeros(1), 1)
            world.all_reduce(a)

        attach_two(world, attached, first, lambda: world.all_reduce(b))
        if world.rank == 1:
            time.sleep(0.5)  # A blocked PyTorch callback would be overtaken by now.
            world.send(np.ones(1), 0)
            world.all_reduce(a)
            world.all_reduce(b)
        init().rank_sync()
        assert (a[0], b[0]) == (2, 200)


def test_callbacks_that_sleep_or_wait_in_a_collective_keep_their_order():
    attached, waiting = Latch(), Latch()

    @on_ranks(2)
    def _(world):
        order = []

        def first():
            time.sleep(0.3)
            waiting.arrive()
            world.barrier(async_op=True).wait()
            order.append(1)

        attach_two(world, attached, first, lambda: order.append(2))
        if world.rank == 1:
            waiting.wait()
            time.sleep(0.4)
            world.barrier()
        else:
            eventually(lambda: len(order) == 2, "both callbacks")
            assert order == [1, 2]


def test_a_stuck_callback_and_a_wait_for_the_engine_warn_and_show_in_status():
    attached, release = Latch(), Latch()

    def body(world):
        called = threading.Event()
        attach_two(world, attached, release.wait, called.set)
        if world.rank == 0:
            init().engine.wait()
            assert called.wait(HANG_TIMEOUT)
        release.wait()

    with Job(2, PLAIT_WARN_AFTER=0.3) as job:
        stuck, _ = job.start(body)
        texts = ["a callback: rank 0 waited 0.3 s for it to return", "engine.wait: rank 0 waited"]
        eventually(lambda: all(text in stuck.output() for text in texts), "the warnings")
        await_status(stuck, lambda job: "a callback" in str(job) and "engine.wait" in str(job))
        release.arrive()
        job.results()
