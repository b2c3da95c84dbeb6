"""How ranks on several hosts find each other, and which addresses they take."""

import contextlib
import multiprocessing
import os
import signal
import socket
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import plait
from hosts.cluster import ClusterJob, bytes_sent, cluster, connections, tcp_sockets, virtual_hosts
from ranks import Job, Latch, assert_usable, eventually, process_state

NO_LEADER = {"PLAIT_LEADER": None, "PLAIT_SECRET": None}
MASTER = {**NO_LEADER, "MASTER_ADDR": "host0", "MASTER_PORT": 29500}


def exercise(world):
    """Sends a message between every pair of ranks."""
    assert_usable(world)
    others = [rank for rank in range(world.size) if rank != world.rank]
    got = np.zeros((world.size, 1), np.int64)
    works = [world.send(np.array([world.rank]), peer, async_op=True) for peer in others]
    for work in works + [world.recv(got[peer], peer, async_op=True) for peer in others]:
        work.wait()
    assert got[others, 0].tolist() == others


def join(**arguments):
    """Joins and checks the job. Returns rank 0's address as this rank sees it, or the error."""
    try:
        with plait.init(**arguments) as context:
            exercise(context.world)
            return context.leader_ip
    except plait.Error as error:
        return error


def join_all(job, function=join):
    for rank in reversed(range(job.size)):
        job.fork(rank, function)
    return job.results()[::-1]


@pytest.mark.parametrize("placement", [[0, 0, 1, 1], [0, 1, 1, 1, 2, 2], [1, 0, 2, 1, 0]], ids=str)
def test_neighbours_share_memory_and_the_others_use_tcp(placement):
    counted = Latch(len(placement))

    def body(world):
        exercise(world)
        remote = sum(host != placement[world.rank] for host in placement)
        eventually(lambda: connections() == remote, "one connection for each remote rank")
        counted.arrive(world.rank)
        counted.wait()
        x = np.arange(300_000, dtype=np.float32) + world.rank
        world.all_reduce(x)
        assert x[-1] == 299_999 * world.size + sum(range(world.size))

    with virtual_hosts(max(placement) + 1) as hosts, ClusterJob(hosts, placement) as job:
        job.start(body)
        job.results()


def test_the_leader_holds_one_connection_for_each_host():
    counted = Latch()

    def body(world):
        if world.rank == 0:
            eventually(lambda: connections() == 3, "one connection for each other host")
            counted.arrive()
        counted.wait()

    with cluster([2, 3, 3, 3]) as job:
        job.start(body)
        job.results()


def test_ipv6_only():
    with cluster([2, 2], ipv4=False, ipv6=True, PLAIT_LEADER="[fd77::1]:29400") as job:
        assert join_all(job) == ["127.0.0.1"] * 2 + ["fd77::1"] * 2


@pytest.mark.parametrize("own_name", ["127.0.1.1 {}", "# {}"], ids=["loopback", "nothing"])
def test_a_host_name_that_resolves_to(own_name):
    with cluster([2, 1, 1]) as job:
        for host in job.hosts:
            others = [f"{other.ip} {other.name}" for other in job.hosts if other is not host]
            job.hosts.write_names(host, [own_name.format(host.name), *others])
        assert join_all(job)[-1] == "10.77.0.1"


def test_ipv4_on_one_host_and_ipv6_first_on_another():
    with cluster([1, 1, 1], ipv6=True) as job:
        job.hosts[1].ip_commands("address flush dev eth0 to fd77::/64")
        for host in job.hosts:
            job.hosts.write_names(host, ["fd77::1 host0", "10.77.0.1 host0"])
        assert join_all(job)[1] == "10.77.0.1"


def test_unreachable_addresses_are_skipped(tmp_path):
    with cluster([2, 1, 1], **NO_LEADER, PLAIT_FILE=tmp_path / "rendezvous") as job:
        for index, host in enumerate(job.hosts):
            host.ip_commands(
                "link add name docker0 up type bridge",
                "address add dev docker0 172.17.0.1/16",
                f"address add dev docker0 172.17.0.{index + 2}/16",
                "route add default via 172.17.0.99",
            )
        assert join_all(job)[-1] == "10.77.0.1"


def test_ifname_chooses_the_network():
    def body(world):
        world.all_reduce(np.zeros(1 << 20, np.float32))
        return bytes_sent("eth0"), bytes_sent("ib0")

    with cluster([2, 2], PLAIT_IFNAME="absent0,ib0") as job:
        job.hosts.add_network("ib0", [["10.88.0.1"], ["10.88.0.2"]])
        job.start(body)
        for usual, chosen in job.results():
            assert usual < 1 << 16 < chosen


def test_a_failure_lists_what_was_tried():
    with cluster([1, 1], ipv6=True) as job:
        job.hosts.write_names(job.hosts[1], ["fd77::1 host0", "10.77.0.1 host0"])
        refused = job.fork(1, lambda: join(timeout=2))
        nameless = job.fork(1, lambda: join(timeout=0.1), PLAIT_LEADER="host9:1")
        for address in ("10.77.0.1:29400: ", "[fd77::1]:29400: "):
            assert address in str(refused.result())
        assert isinstance(refused.result(), plait.TimeoutError)
        assert refused.result().ranks == [0]
        assert '"host9" resolves to nothing' in str(nameless.result())


def test_a_broadcast_function_needs_no_variable():
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(4)]

    def main(rank):
        def broadcast(text):
            for _, sender in pipes if rank == 0 else []:
                sender.send(text)
            return pipes[rank][0].recv()

        return join(rank=rank, size=4, broadcast=broadcast)

    with cluster([2, 2], **NO_LEADER, WORLD_SIZE=None, RANK=None) as job:
        job.fork_all(main)
        assert job.results() == ["127.0.0.1"] * 2 + ["10.77.0.1"] * 2


@pytest.mark.parametrize("local_size", [None, 2])
def test_rank_size_and_master_addr_are_enough(local_size):
    def main():
        with socket.socket() as store:  # Occupies the port, as PyTorch's store would.
            if os.environ["RANK"] == "0":
                store.bind(("", 29500))
                store.listen()
            return [join() for _ in range(2 if local_size else 1)][-1]

    with cluster([2, 2], **MASTER, LOCAL_WORLD_SIZE=local_size) as job:
        job.hosts.write_names(job.hosts[0], ["127.0.1.1 host0"])
        assert join_all(job, main) == ["127.0.0.1"] * 2 + ["10.77.0.1"] * 2


@pytest.mark.parametrize("master", ["host0", "host1", "host9"], ids=["own", "other", "unknown"])
def test_ranks_of_one_host_meet_whichever_host_master_addr_names(master):
    with (
        virtual_hosts(2) as hosts,
        ClusterJob(hosts, [0, 0], **MASTER | {"MASTER_ADDR": master}) as job,
    ):
        job.start(lambda _: tcp_sockets())
        assert job.results() == [[], []]


def test_master_addr_admits_only_ranks_with_the_secret():
    with cluster([1, 1], **MASTER | {"PLAIT_SECRET": "right"}, LOCAL_WORLD_SIZE=1) as job:
        leader = job.fork(0, join)
        assert isinstance(job.fork(1, join, PLAIT_SECRET=None).result(), plait.MismatchError)
        assert job.fork(1, join).result() == "10.77.0.1"
        assert leader.result() == "127.0.0.1"


def all_threads_sleep(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread may end meanwhile.
        return all(process_state(task.name) == "S" for task in Path(f"/proc/{pid}/task").iterdir())
    return False


@pytest.mark.parametrize("busy", [0, 1], ids=["rank 0", "another rank"])
def test_a_full_listen_queue_is_tried_again(busy, tmp_path):
    def main():
        Path("/proc/sys/net/core/somaxconn").write_text("0")  # A backlog of one, here.
        return join()

    def await_connections(process, count):
        """A rank has a file of rings, open or mapped, for each that it has dialled or accepted."""

        def ring_files():
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            inodes = {int(line.split()[4]) for line in maps if "plait-rings" in line}
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if "plait-rings" in str(link.readlink()):
                        inodes.add(link.stat().st_ino)
            return inodes

        eventually(
            lambda: process.ended() or len(ring_files()) >= count,
            f"{process.label} to have {count} connections",
        )

    file = tmp_path / "rendezvous"
    with cluster([4], **NO_LEADER, PLAIT_FILE=file, LOCAL_WORLD_SIZE=4) as job:
        first = [job.fork(rank, main) for rank in range(busy + 1)]
        eventually(file.exists, "rank 0 to listen")
        await_connections(first[0], busy)
        # Rank 0 answers the hello, and only then does the applicant's thread point to its message.
        for process in first:
            eventually(partial(all_threads_sleep, process.pid), "the application to be sent")
        first[busy].stop()
        for rank in range(busy + 1, 4):
            job.fork(rank, main)
        for rank in range(busy + 1, 4):
            await_connections(job.processes[rank], rank if busy else 1)
        first[busy].send(signal.SIGCONT)
        assert job.results() == ["127.0.0.1"] * 4


@pytest.mark.parametrize("route", ["leader", "file"])
def test_a_job_may_close_and_start_again(route, tmp_path):
    file = {**NO_LEADER, "PLAIT_FILE": tmp_path / "rendezvous", "LOCAL_WORLD_SIZE": 2}
    with cluster([2, 2], **(file if route == "file" else {})) as job:
        assert join_all(job, lambda: [join() for _ in range(3)])[-1] == ["10.77.0.1"] * 3
    assert list(tmp_path.iterdir()) == []


def test_the_stale_file_of_a_killed_job_does_not_stop_the_next(tmp_path):
    path = tmp_path / "rendezvous"
    with cluster([1, 2], **NO_LEADER, PLAIT_FILE=path, LOCAL_WORLD_SIZE=1) as job:
        killed = job.fork(0, join)
        eventually(path.exists, "the rendezvous file")
        killed.kill()
        assert path.stat().st_mode & 0o777 == 0o600
        early = job.fork(1, join, PLAIT_WARN_AFTER=0.01)
        eventually(lambda: "waited" in early.output(), "an attempt with the stale file")
        job.fork(0, join)
        job.fork(2, join)
        assert job.results() == [None, "10.77.0.1", "127.0.0.1", "10.77.0.1"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["data", "folder", "pipe"])
def test_another_file_is_left_alone(rank, kind, tmp_path):
    path = tmp_path / "precious"
    makers = {"data": lambda at: at.write_text("mine"), "folder": Path.mkdir, "pipe": os.mkfifo}
    makers[kind](path)
    with Job(2, PLAIT_FILE=path, LOCAL_WORLD_SIZE=2) as job:
        error = job.fork(rank, join).result()
    assert isinstance(error, plait.ArgumentError)
    assert f'PLAIT_FILE "{path}"' in str(error)
    assert list(tmp_path.iterdir()) == [path]
    assert kind != "data" or path.read_text() == "mine"


@pytest.mark.parametrize("variables", [{"LOCAL_WORLD_SIZE": 1}, {"PLAIT_LEADER": "localhost:1"}])
def test_without_a_rendezvous_the_error_says_what_to_set(variables):
    with Job(2) as job:
        error = job.fork(1, join, **variables).result()
    assert isinstance(error, plait.ArgumentError)
    assert "PLAIT_LEADER" in str(error)
    assert "PLAIT_SECRET" in str(error)


def test_the_start_times_out_everywhere_and_names_who_is_missing():
    with cluster([1, 3]) as job:
        for rank in (2, 1, 0):
            job.fork(rank, lambda rank=rank: join(timeout=30 if rank else 3))
        for error in job.results():
            assert isinstance(error, plait.TimeoutError)
            assert error.ranks == [3]


@pytest.mark.parametrize("victim", [1, 2], ids=["gateway", "behind it"])
def test_a_death_during_the_start_is_named_everywhere(victim):
    with cluster([1, 3]) as job:
        leader = job.fork(0, join, PLAIT_WARN_AFTER=2)
        job.fork(1, join)
        sockets = Path(f"/proc/{job.hosts[1].pid}/net/unix")
        eventually(lambda: "@plait-" in sockets.read_text(), "rank 1 to be the gateway")
        job.fork(2, join)
        eventually(lambda: "waited" in leader.output(), "the leader's warning")
        if "for rank 3 to join" not in leader.output():
            pytest.skip("the ranks took more than 2 s to apply")
        job.processes[victim].kill()
        for error in filter(None, job.results()):
            assert isinstance(error, plait.PeerError)
            assert error.ranks in ([victim], [victim, 3])  # The leader adds who is absent.


def test_a_duplicate_behind_a_gateway_is_refused():
    with cluster([1, 2]) as job:
        for rank in (0, 1, 1):
            job.fork(rank, join)
        for error in job.results():
            assert isinstance(error, plait.MismatchError)
            assert "duplicate of rank 1" in str(error)
