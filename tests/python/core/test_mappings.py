"""How a rank maps its peers' shared arrays, and how it reads their private memory."""

import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import plait
from hosts.mock_libraries import build_library
from process_info import status_bytes
from ranks import eventually, held_resources, on_ranks

MIB = 1 << 20
DIRECT_COUNT = 8192  # Two ranks reduce this many float32 directly in each other's arrays.


def mappings():
    return held_resources()["mappings"]


def test_keyed_and_blocking_reductions_of_shared_arrays_run_at_once():
    @on_ranks(2)
    def _(world):
        arrays = [plait.init().empty(16 * DIRECT_COUNT, np.float32) for _ in range(16)]
        for _ in range(300):
            for index, x in enumerate(arrays):
                x[:] = index + 1
            works = [world.all_reduce(arrays[i], key=f"k{i}", async_op=True) for i in range(8)]
            for x in arrays[8:]:
                world.all_reduce(x)
            for work in works:
                work.wait()
            for index, x in enumerate(arrays):
                assert x.min() == x.max() == 2 * (index + 1)


def test_all_groups_share_a_bounded_number_of_mappings():
    @on_ranks(2)
    def _(world):
        arrays = [plait.init().empty(DIRECT_COUNT, np.float32) for _ in range(600)]
        groups = [world.subgroup([0, 1]) for _ in range(3)]
        for x in arrays:
            x[:] = 1
        before = mappings()
        for group in groups:
            for x in arrays:
                group.all_reduce(x)
        assert 500 < mappings() - before < 520
        assert all(x.min() == x.max() == 8 for x in arrays)
        world.barrier()


def test_an_idle_rank_unmaps_the_arrays_that_its_peer_has_freed():
    @on_ranks(2)
    def _(world):
        def reduce_new_arrays(count):
            arrays = [plait.init().empty(DIRECT_COUNT, np.float32) for _ in range(count)]
            for x in arrays:
                world.all_reduce(x)
            return arrays

        kept = reduce_new_arrays(1)
        before = mappings()
        for count in (5, 600):  # 600 overflows the owner's list of freed arrays.
            reduce_new_arrays(count)
            eventually(lambda: mappings() <= before, "freed arrays to be unmapped")
        kept[0][:] = 1
        world.all_reduce(kept[0])
        assert (kept[0] == 2).all()


def test_short_lived_shared_arrays_do_not_use_up_the_address_space():
    @on_ranks(2)
    def _(world):
        limit = status_bytes("VmSize") + 1024 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for _ in range(100):
            x = plait.init().empty(16 * MIB, np.float32)[:DIRECT_COUNT]
            x[:] = 1
            world.all_reduce(x)
            assert (x == 2).all()


# Makes SO_PEERCRED give the caller's own pid, as gVisor did before 2025-11.
OWN_PID_AS_PEER = """
    #include <sys/socket.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    extern "C" int getsockopt(int fd, int level, int name, void* value, socklen_t* size) {
      const int result = syscall(SYS_getsockopt, fd, level, name, value, size);
      if (result == 0 && level == SOL_SOCKET && name == SO_PEERCRED) {
        static_cast<ucred*>(value)->pid = getpid();
      }
      return result;
    }
"""

FORKED_GATHER = """
    import socket, struct
    import numpy as np
    from ranks import on_ranks

    part = np.empty(256 << 10, np.uint8)  # At the same address on both ranks.
    inherited, _ = socket.socketpair()

    @on_ranks(2)
    def pids(world):
        part[:] = world.rank + 1
        for _ in range(2):
            whole = np.zeros((2, len(part)), np.uint8)
            world.all_gather(whole, part)
            assert (whole == [[1], [2]]).all()
        return struct.unpack("i", inherited.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))

    assert pids[0] != pids[1], "the library is not in effect"
"""


def test_a_wrong_peer_pid_from_the_system_does_not_give_wrong_data(tmp_path):
    library = build_library(tmp_path / "own_pid.so", OWN_PID_AS_PEER)
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(FORKED_GATHER)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"LD_PRELOAD": library},
        check=True,
    )
