"""PLAIT_TLS: what an observer of the link sees, what altered data does, and ranks that differ."""

import ctypes
import os
import re
import signal
import socket
import sys
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP, cluster
from joining.jobs import grow_to, member, open_job
from ranks import (
    HANG_TIMEOUT,
    Job,
    Latch,
    Process,
    assert_usable,
    clean_environment,
    die,
    eventually,
    on_ranks,
    run_commands,
)

SECRET = uuid.uuid4().hex
TLS = {"PLAIT_TLS": 1, "PLAIT_SECRET": SECRET}
MARK = b"a tensor's bytes"
# Overwrites a byte of each large packet. A veth device leaves TCP's checksum unchecked.
ALTER_PACKETS = """table inet alter {
chain input {
type filter hook input priority 0
meta l4proto tcp meta length > 1000 @th,4096,16 set 0x5555
}
}
"""


def marked(size_bytes):
    return np.frombuffer(bytearray(MARK * (size_bytes // len(MARK))), np.uint8)


@contextmanager
def captured(host):
    """Yields a bytearray that holds, after the block, the packets on the host's eth0."""
    every_protocol, force_buffer_size = socket.htons(3), 33  # ETH_P_ALL, SO_RCVBUFFORCE
    started, ended = Latch(), Latch()

    def capture():
        host.enter()
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol) as link:
            with suppress(PermissionError):
                link.setsockopt(socket.SOL_SOCKET, force_buffer_size, 64 << 20)
            link.bind(("eth0", 3))
            link.setblocking(False)
            started.arrive()
            ended.wait()
            seen = bytearray()
            with suppress(BlockingIOError):
                while True:
                    seen += link.recv(1 << 17)
            return seen

    process = Process(capture, clean_environment(), "the capture")
    try:
        started.wait()
        packets = bytearray()
        yield packets
        ended.arrive()
        packets += process.result()
    finally:
        process.close()


def start_grow_and_exchange():
    """Makes each kind of connection between hosts: the ticket's, a newcomer's and the job's."""
    with plait.init() as context:
        group = grow_to(context.world, 4)
        for size_bytes in (64, 16 << 10):
            data = marked(size_bytes) if group.rank == 0 else np.zeros(size_bytes, np.uint8)
            group.broadcast(data, root=0)
            group.all_reduce(data, op="max")
            assert np.array_equal(data, marked(size_bytes))


@pytest.mark.parametrize("tls", [0, 1])
def test_a_capture_shows_tensors_tickets_and_host_names_only_without_tls(tls):
    with (
        cluster([2, 1], PLAIT_TLS=tls, PLAIT_JOIN="host0:29401") as job,
        captured(job.hosts[1]) as packets,
    ):
        job.fork_all(lambda _: start_grow_and_exchange())
        job.fork(2, start_grow_and_exchange, PLAIT_JOIN_ONLY=1)
        job.results()
    assert b"plaitcp1" in packets
    assert len(packets) > 32 << 10
    assert [text in packets for text in (MARK, b"plait1/", b"host1")] == [not tls] * 3


@pytest.mark.parametrize("tls", [0, 1])
def test_an_altered_byte_goes_unnoticed_only_without_tls(tls):
    formed, altered = Latch(2), Latch()

    def body(world):
        world.barrier()
        formed.arrive(world.rank)
        altered.wait()
        data = marked(1 << 20) if world.rank == 0 else np.zeros(1 << 20, np.uint8)
        try:
            world.broadcast(data, root=0)
            world.barrier()
        except plait.PeerError as error:
            return str(error), set(data.tobytes()) <= {0, *MARK}
        return "", np.array_equal(data, marked(1 << 20))

    with cluster([1, 1], PLAIT_TLS=tls) as job:
        job.start(body)
        formed.wait()
        job.hosts[1].configure("nft", "-f", "-", script=ALTER_PACKETS)
        altered.arrive()
        (sender_error, _), (error, is_unaltered) = job.results()
    assert is_unaltered == bool(tls)
    if tls:
        assert "rank 0" in error
        assert "its data was altered on the way" in error
        assert "rank 1" in sender_error
    else:
        assert sender_error == error == ""


@pytest.mark.parametrize("odd_rank", [0, 1, 2, 3], ids="rank{}".format)
@pytest.mark.parametrize("odd_setting", [0, 1])
def test_all_ranks_are_told_if_one_differs(odd_rank, odd_setting):
    def main():
        with pytest.raises(plait.MismatchError, match=r"PLAIT_TLS=1.* on all ranks or on none"):
            plait.init()

    with cluster([2, 1, 1]) as job:
        for rank in range(4):
            job.fork(rank, main, PLAIT_TLS=odd_setting if rank == odd_rank else 1 - odd_setting)
        job.results()


@pytest.mark.parametrize("tls", [0, 1])
def test_a_newcomer_that_differs_is_told_so_and_disturbs_nobody(tls):
    def refused():
        with pytest.raises(plait.MismatchError, match=r"cannot join the job.*PLAIT_TLS=1"):
            plait.init()

    with open_job(1, PLAIT_SECRET=SECRET, PLAIT_TLS=tls) as job:
        job.fork(0, partial(member, 2))
        job.fork(0, refused, PLAIT_JOIN_ONLY=1, PLAIT_TLS=1 - tls).result()
        job.fork(0, partial(member, 2), PLAIT_JOIN_ONLY=1)
        assert job.results() == [(False, 0, 2), None, (True, 1, 2)]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PLAIT_TLS": "yes"}, 'PLAIT_TLS is "yes"'),
        ({"PLAIT_SECRET": None}, "PLAIT_SECRET is not set"),
        ({"PLAIT_SECRET": "password"}, "fewer than 16 characters"),
        ({"PLAIT_TRANSPORT": "ucx"}, "UCX does not encrypt"),
    ],
)
def test_settings_that_would_leave_traffic_unprotected_are_refused(variables, message):
    def main():
        with pytest.raises(plait.ArgumentError, match=message):
            plait.init()

    with Job(1, **TLS | variables) as job:
        job.fork(0, main).result()


def test_a_death_is_known_as_such_and_a_stopped_rank_is_waited_for():
    formed, stopped, reduced = Latch(4), Latch(), Latch(4)

    def body(world):
        formed.arrive(world.rank)
        stopped.wait()
        data = np.full(3 << 20, world.rank, np.float32)  # More than the sockets hold.
        world.all_reduce(data)
        assert (data == 6).all()
        reduced.arrive(world.rank)
        reduced.wait()
        if world.rank == 3:
            die()
        with pytest.raises(plait.PeerError, match=r"rank 3 .* died"):
            world.barrier()
        assert_usable(world.shrink())

    with Job(4, **FORCED_TCP, **TLS, PLAIT_WARN_AFTER=0.2) as job:
        ranks = job.start(body)
        formed.wait()
        ranks[2].stop()
        stopped.arrive()
        eventually(lambda: any("rank 2" in rank.output() for rank in ranks), "a warning")
        ranks[2].send(signal.SIGCONT)
        job.results(killed=[3])


def test_a_rank_whose_openssl_has_shut_down_at_its_exit_counts_as_dead():
    formed, shut_down, sent = Latch(2), Latch(), Latch()

    def body(world):
        world.barrier()
        formed.arrive(world.rank)
        formed.wait()
        if world.rank == 1:
            [openssl] = set(re.findall(r"/\S*libcrypto\S*", Path("/proc/self/maps").read_text()))
            ctypes.CDLL(openssl).OPENSSL_cleanup()
            shut_down.arrive()
            sent.wait()
            with pytest.raises(plait.TimeoutError):  # Meanwhile it reads what has come.
                world.recv(np.empty(1), 0, timeout=0.1)
            die()
        shut_down.wait()
        work = world.send(np.ones(1), 1, async_op=True)
        sent.arrive()
        with pytest.raises(plait.PeerError, match=r"rank 1 .* died"):
            work.wait()

    with Job(2, **FORCED_TCP, **TLS) as job:
        job.start(body)
        job.results(killed=[1])


def test_record_padding_in_openssls_configuration_does_not_break_joining(tmp_path):
    configuration = tmp_path / "openssl.cnf"
    configuration.write_text(
        "openssl_conf=a\n[a]\nssl_conf=b\n[b]\nsystem_default=c\n[c]\nRecordPadding=512\n"
    )
    program = "from joining.jobs import member; member(2)"
    launch = [sys.executable, "-c", program]
    variables = {"PLAIT_JOIN": uuid.uuid4().hex, "PLAIT_TIMEOUT": HANG_TIMEOUT}
    variables |= {"OPENSSL_CONF": configuration, "PYTHONPATH": Path(__file__).parents[1]}
    run_commands(launch, launch, **TLS, **variables)


def test_a_program_may_remove_the_secret_once_it_has_started():
    @on_ranks(2, **FORCED_TCP, **TLS)
    def _(world):
        del os.environ["PLAIT_SECRET"]
        with plait.ps.init(layout="colocated", group=world) as job:
            assert job.table("items", dim=2).pull([1, 2]).shape == (2, 2)


def test_a_group_that_wants_tls_shares_no_connection_in_the_clear(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("plait.torch._backend")  # Builds the adapter, once.
    dist = torch.distributed

    def main(rank):
        with plait.init():
            os.environ["PLAIT_TLS"] = "1"
            store = dist.FileStore(str(tmp_path / "store"), 2)
            dist.init_process_group("plait", store=store, rank=rank, world_size=2)
            data = torch.from_numpy(marked(16 << 10))
            dist.broadcast(data, 0)
            dist.destroy_process_group()

    with cluster([1, 1]) as job, captured(job.hosts[1]) as packets:
        job.fork_all(main)
        job.results()
    assert len(packets) > 16 << 10
    assert MARK not in packets
