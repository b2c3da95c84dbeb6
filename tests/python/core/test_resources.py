"""The memory, CPU time and descriptors that a rank uses, and hosts with tight limits."""

import ctypes
import os
import platform
import re
import struct
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from ranks import Job, Latch, assert_released, assert_usable, die, held_resources, on_ranks

MIB = 1 << 20
libc = ctypes.CDLL(None, use_errno=True)


def exercise(group, size_bytes):
    """Makes every kind of call that allocates resources."""
    rank, size = group.rank, group.size
    for empty in (np.empty, plait.init().empty):
        x = empty(size_bytes, np.uint8)
        x[:] = 1
        group.all_reduce(x)
        group.all_reduce(x, "max", key="k", async_op=True).wait()
        assert x.min() == x.max() == size
    work = group.send(x, (rank + 1) % size, async_op=True)
    group.recv(np.empty_like(x))
    work.wait()


@pytest.mark.parametrize("end", ["close", "drop", "shrink"])
def test_groups_release_what_they_took(end):
    @on_ranks(3)
    def _(world):
        def cycle():
            group = world.subgroup([2, 0, 1])
            x = np.ones(100_000)
            group.all_reduce(x, key="k", async_op=True).wait()
            if end == "shrink":
                group = group.shrink()
                assert_usable(group)
            if end == "close":
                group.close()
                return group  # Closing must be enough.

        cycle()  # Threads start when first needed.
        world.barrier()
        before = held_resources()
        kept = [cycle() for _ in range(20)]
        assert_released(before)
        assert len(kept) == 20
        world.barrier()


@pytest.mark.parametrize("death", [False, True])
def test_a_closed_context_holds_nothing(death):
    def main():
        before = held_resources()
        with plait.init() as context:
            group = context.world.split(0)
            exercise(group, MIB)
            group.barrier(async_op=True).then(print)
            context.world.barrier()
            if death and group.rank == 0:
                die()
            if death:
                exercise(group.shrink(), MIB)
        assert_released(before)

    with Job(3) as job:
        for rank in range(3):
            job.fork(rank, main)
        job.results()


def test_peers_unmap_shared_arrays_that_were_dropped():
    @on_ranks(2)
    def _(world):
        for _ in range(100):
            x = plait.init().empty(4 * MIB, np.uint8)
            x[:] = 1
            world.all_reduce(x)
        assert memory_bytes("Pss_Shmem") < 48 * MIB


def memory_bytes(field):
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE)[1]) * 1024


@pytest.mark.parametrize("size", [2, 8])
def test_a_rank_grows_by_at_most_16_mib(size):
    allocated, measured = Latch(size), Latch(size)

    def main():
        x, y = np.ones(6 * MIB, np.float32), np.ones(6 * MIB, np.float32)
        rank = int(os.environ["RANK"])
        allocated.arrive(rank)
        allocated.wait()
        before = memory_bytes("Pss")
        with plait.init() as context:
            world, part = context.world, y[: len(y) // size]
            world.all_reduce(x)
            world.all_reduce(x, key="k", async_op=True).wait()
            world.broadcast(x, 1)
            world.reduce_scatter(part, x)
            world.all_gather(x, part)
            world.all_to_all(y, x)
            for step in range(1, size):
                work = world.send(x[: len(part)], (rank + step) % size, async_op=True)
                world.recv(part, (rank - step) % size)
                work.wait()
            growth = memory_bytes("Pss") - before
            measured.arrive(rank)
            measured.wait()
        return growth

    with Job(size) as job:
        for rank in range(size):
            job.fork(rank, main)
        assert max(job.results()) <= 16 * MIB


@pytest.mark.parametrize("kind", ["send", "recv", "instruction"])
def test_pending_work_on_sliding_windows_takes_linear_memory(kind):
    @on_ranks(1)
    def _(world):
        count, tokens = 8000, []
        x = np.zeros(2 * count, np.uint8)
        engine = plait.Engine(plait.init().pool, high_water=2 * count)
        engine.submit(start=tokens.append, writes=[x])
        before = memory_bytes("Pss")
        for start in range(count):
            window = x[start : start + count]
            if kind == "instruction":
                engine.submit(int, reads=[window])
            else:
                getattr(world, kind)(window, 0, async_op=True)
        assert memory_bytes("Pss") - before < count * 8192
        world.abort()
        engine.shutdown()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_waiting_rank_sleeps(async_op):
    @on_ranks(2)
    def _(world):
        world.barrier(async_op=async_op)
        world.barrier()
        if world.rank == 1:
            time.sleep(1)  # The wait to be measured.
        start = time.process_time()
        world.barrier(async_op=True).wait() if async_op else world.barrier()
        assert time.process_time() - start < 0.1  # A rank that spins takes about 1 s.


def test_ranks_that_outnumber_the_cores_do_not_spin():
    core = min(os.sched_getaffinity(0))

    def main():
        os.sched_setaffinity(0, {core})
        with plait.init() as context:
            x = np.zeros(1)
            context.world.barrier()
            start = time.process_time()
            for _ in range(1000):
                context.world.all_reduce(x)
            return (time.process_time() - start) / 1000

    with Job(5) as job:
        for rank in range(5):
            job.fork(rank, main)
        # A rank that spun would burn the rest of its time slice, a millisecond or more, each call.
        assert max(job.results()) < 200e-6


def shrink_dev_shm():
    """Gives this process and its children a private /dev/shm of 64 KiB, if the kernel lets it."""
    new_user_and_mount_namespaces = 0x10000000 | 0x20000
    user, group = os.getuid(), os.getgid()
    if libc.unshare(new_user_and_mount_namespaces) != 0:
        return False
    try:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    except OSError:
        return False
    return libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=64k") == 0


def test_a_tiny_dev_shm_is_enough_and_stays_empty():
    def body(world):
        exercise(world, 20 * MIB)
        return list(Path("/dev/shm").iterdir())

    with Job(1) as job:
        results = job.fork(0, lambda: on_ranks(2)(body) if shrink_dev_shm() else None).result()
    if results is None:
        pytest.skip("needs user namespaces")
    assert results == [[], []]


def test_a_killed_job_leaves_nothing_and_starts_again_under_its_name():
    running = Latch(3)

    def forever(world):
        exercise(world, MIB)
        running.arrive(world.rank)
        while True:
            exercise(world, MIB)

    def sockets_of(process):
        links = (str(fd.readlink()) for fd in Path(f"/proc/{process.pid}/fd").iterdir())
        return {link[8:-1] for link in links if link.startswith("socket:")}

    with Job(3) as job:
        processes = job.start(forever)
        running.wait()
        for process in processes:
            process.stop()
        sockets = set().union(*map(sockets_of, processes))
        for process in processes:
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            named = [line for line in maps if " rw-s " in line and "(deleted)" not in line]
            assert not named, "a shared mapping has a file that would outlive the job"
            process.kill()
        rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        assert not [row for row in rows if row[6] in sockets and len(row) > 7]
        job.start(lambda world: exercise(world, MIB))
        job.results()


def deny_ptrace():
    """Makes this process's ptrace and cross-process copies fail, as container profiles do."""
    calls = {"x86_64": (101, 310, 311, 438), "aarch64": (117, 270, 271, 438)}[platform.machine()]
    load_number, jump_if_equal, answer, allow, deny = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001
    program = [
        (load_number, 0, 0, 0),
        *[(jump_if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)],
        (answer, 0, 0, allow),
        (answer, 0, 0, deny),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert libc.prctl(set_no_new_privileges, 1, 0, 0, 0) == 0
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    assert libc.prctl(set_seccomp, filter_mode, header, 0, 0) == 0
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1


@pytest.mark.parametrize("denied", [(0, 1, 2), (1,)], ids=str)
def test_nothing_needs_ptrace_rights(denied):
    def main():
        if int(os.environ["RANK"]) in denied:
            deny_ptrace()
        with plait.init() as context:
            exercise(context.world, 8 * MIB)

    with Job(3) as job:
        for rank in range(3):
            job.fork(rank, main)
        job.results()
