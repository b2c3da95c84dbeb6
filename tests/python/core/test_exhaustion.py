"""Ranks that reach their `ulimit -v`. tests/cpp/exhaustion fails each single allocation."""

import contextlib
import ctypes
import resource
import threading

import numpy as np
import pytest

import plait
from process_info import status_bytes
from ranks import HANG_TIMEOUT, Job, Latch, assert_usable, init, on_ranks

STACK_BYTES = 1 << 27

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]


@contextlib.contextmanager
def address_space(spare_bytes):
    used = status_bytes("VmSize")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def need_new_stacks():
    """Makes new threads need larger stacks than those that glibc cached before the fork."""
    attributes = ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
    assert libc.pthread_setattr_default_np(attributes) == 0


@contextlib.contextmanager
def heap(spare_bytes):
    """Exhausts malloc, except for one block of `spare_bytes`."""
    spare = libc.malloc(spare_bytes)
    with address_space(0):
        for size in (1 << 20, 1 << 14, 1 << 8, 16):
            while libc.malloc(size):
                pass
        libc.free(spare)
        yield


@pytest.mark.parametrize("shared_memory", [0, 1])
@pytest.mark.parametrize("spare_bytes", [16, 2000, 6000, 20_000])
def test_running_out_of_memory_is_an_error_on_every_rank(spare_bytes, shared_memory):
    def body(world):
        context = init()
        context.engine.submit(int)
        context.rank_sync()
        world.barrier()
        groups, error = [], None
        with heap(spare_bytes) if world.rank == 1 else contextlib.nullcontext():
            try:
                while True:
                    groups.append(world.subgroup([0, 1]))
                    groups[-1].barrier()
            except (plait.Error, MemoryError) as raised:
                error = raised
        if world.rank == 1:
            assert isinstance(error, MemoryError) or "memory" in str(error)
        else:
            assert isinstance(error, plait.PeerError)
            assert list(error.ranks) == [1]

    with Job(2, PLAIT_SHM=shared_memory, PLAIT_TRANSPORT="tcp", PLAIT_IFNAME="lo") as job:
        job.start(body)
        job.results()


@pytest.mark.parametrize("timeout", [None, 0.1])
def test_then_raises_if_no_thread_can_start_for_the_callback(timeout):
    attached = Latch()

    @on_ranks(2)
    def _(world):
        x = np.full(1, world.rank)
        if world.rank == 1:
            attached.wait()
            if timeout is None:
                world.send(x, 0)
                assert_usable(world)
            return
        need_new_stacks()
        refused, called = [], threading.Event()
        work = world.recv(x, 1, async_op=True)
        with (
            address_space(STACK_BYTES // 2),
            pytest.raises(plait.Error, match="cannot start thread"),
        ):
            work.then(refused.append)
        work.then(lambda _: called.set())
        if timeout is not None:
            with address_space(STACK_BYTES // 2), pytest.raises(plait.TimeoutError):
                work.wait(timeout)
        attached.arrive()
        assert called.wait(HANG_TIMEOUT)
        assert not refused
        if timeout is None:
            assert x[0] == 1
            assert_usable(world)
