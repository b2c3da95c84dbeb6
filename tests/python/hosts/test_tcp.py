"""TCP between ranks on loopback: messages, connections, and the authenticating handshake."""

import hashlib
import hmac
import multiprocessing
import os
import random
import socket
import struct
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP, connections, listening_ports, tcp_sockets
from ranks import (
    Job,
    Latch,
    assert_released,
    assert_usable,
    die,
    eventually,
    held_resources,
    on_ranks,
)

MAGIC = b"plaitcp1"


def pattern(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def test_messages_of_every_size_arrive_whole_and_in_order():
    sizes = [0, 1, 7, 8, 9, 8191, 8193, 16 << 10, 65537, 131072, 1 << 20, (9 << 20) + 3]

    @on_ranks(3, **FORCED_TCP)
    def _(world):
        others = [rank for rank in range(3) if rank != world.rank]
        got = {(peer, size): np.empty(size, np.uint8) for peer in others for size in sizes}
        works = [world.send(pattern(size, world.rank), peer, async_op=True) for peer, size in got]
        works += [world.recv(array, peer, async_op=True) for (peer, _), array in got.items()]
        for work in works:
            work.wait()
        for (peer, size), array in got.items():
            assert np.array_equal(array, pattern(size, peer))


def test_all_pairs_may_dial_each_other_at_once():
    counted = Latch(8)

    @on_ranks(8, **FORCED_TCP)
    def _(world):
        others = [rank for rank in range(8) if rank != world.rank]
        got = np.zeros((8, 1), np.int64)
        works = [world.send(np.array([world.rank]), peer, async_op=True) for peer in others]
        for work in works + [world.recv(got[peer], peer, async_op=True) for peer in others]:
            work.wait()
        assert got[others, 0].tolist() == others
        eventually(lambda: connections() == 7, "the duplicate connections to close")
        counted.arrive(world.rank)
        counted.wait()


def test_forming_and_leaving_groups_connects_few_ranks():
    counted = Latch(16)

    @on_ranks(16, **FORCED_TCP)
    def found(world):
        world.subgroup(list(range(16))).close()
        count = connections()
        counted.arrive(world.rank)
        counted.wait()
        return count

    assert found[0] >= 15
    assert max(found[1:]) <= 5  # Rank 0 and two neighbours, whose own dials may be under way.


@pytest.mark.parametrize("abruptly", [False, True])
def test_what_was_sent_arrives_though_the_sender_has_ended(abruptly):
    @on_ranks(4, **FORCED_TCP)
    def _(world):
        # A rank that is killed cannot wait for what its kernel has yet to deliver.
        data = pattern(32 << 10 if abruptly else 3 << 20, 0)
        if world.rank == 1:
            world.send(data, 3)
            if abruptly:
                die()
        if world.rank == 3:
            got = np.empty_like(data)
            world.recv(got, 1)
            assert np.array_equal(got, data)


def test_closing_releases_all_resources():
    def main():
        seen = []
        for _ in range(3):
            with plait.init() as context:
                assert_usable(context.world)
            del context
            seen.append(held_resources())
        assert_released(seen[0])
        assert tcp_sockets() == []

    with Job(2, **FORCED_TCP) as job:
        for rank in range(2):
            job.fork(rank, main)
        job.results()


def test_on_one_host_no_port_is_open():
    assert on_ranks(2)(lambda _: tcp_sockets()) == [[], []]


@pytest.mark.parametrize("local_size", [2, None])
def test_on_one_host_a_broadcast_function_opens_no_port(local_size):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def main(rank):
        def broadcast(text):
            assert listening_ports() == []
            return receiver.recv() if rank else sender.send(text) or text

        with plait.init(broadcast=broadcast):
            return tcp_sockets()

    with receiver, sender, Job(2, LOCAL_WORLD_SIZE=local_size, PLAIT_IFNAME="lo") as job:
        job.fork_all(main)
        assert job.results() == [[], []]


def test_unrelated_connections_do_not_disturb_the_job():
    receiver, sender = multiprocessing.Pipe(duplex=False)
    visited = Latch()

    def body(world):
        sender.send(listening_ports())
        visited.wait()
        assert_usable(world)
        if world.rank in (1, 3):  # These two have yet to connect.
            peer = 4 - world.rank
            sent = world.send(np.ones(1), peer, async_op=True)
            world.recv(np.empty(1), peer)
            sent.wait()

    with receiver, sender, Job(5, **FORCED_TCP) as job, ExitStack() as stack:
        job.start(body)
        noise = random.Random(1)
        for _ in range(5):
            assert receiver.poll(60)
            (port,) = receiver.recv()
            for words in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64, noise.randbytes(1 << 16)]:
                client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                with suppress(ConnectionError):
                    client.sendall(words)
            socket.create_connection(("127.0.0.1", port)).close()
        for _ in range(300):  # More than a rank's limit on pending handshakes.
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        visited.arrive()
        job.results()
        assert [process.output() for process in job.processes] == [""] * 5


def handshake(info, secret, replayed=None):
    """Dials rank 0 as docs/formats.md says. Returns the socket, its answer and the proof."""
    _, token, _, endpoint, _ = info.split("/")
    _, leader_id, port = endpoint.partition("@")[0].split(":")
    key = f"{token}/{secret}".encode()
    connection = socket.create_connection(("127.0.0.1", int(port)), timeout=60)
    challenge = connection.recv(24, socket.MSG_WAITALL)
    assert challenge[:8] == MAGIC
    nonces_and_ids = os.urandom(16) + os.urandom(8) + struct.pack("<Q", int(leader_id, 16))

    def sign(word):
        statement = MAGIC + struct.pack("<Q", word) + challenge[8:] + nonces_and_ids
        return hmac.digest(key, statement, hashlib.sha256)

    proof = replayed or nonces_and_ids + sign(0)
    connection.sendall(proof)
    word, signature = struct.unpack("<Q32s", connection.recv(40, socket.MSG_WAITALL))
    assert signature == (sign(word) if word == 1 else bytes(32))
    return connection, {1: "accepted", 3: "denied"}[word], proof


@pytest.mark.parametrize("secret", ["short", "longer than a block " * 5], ids=len)
def test_the_handshake_is_an_hmac_over_nonces_and_lengths_are_bounded(secret):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def join(broadcast):
        with plait.init(broadcast=broadcast) as context:
            assert_usable(context.world)

    with receiver, sender, Job(2, **FORCED_TCP, PLAIT_SECRET=secret) as job:
        job.fork(0, lambda: join(lambda text: sender.send(text) or text))
        assert receiver.poll(60)
        info = receiver.recv()
        assert secret not in info
        connection, answer, proof = handshake(info, secret)
        with connection:
            assert answer == "accepted"
            connection.sendall(struct.pack("<Q", 1 << 40))
            with pytest.raises(ConnectionResetError):  # An orderly close would mean a death.
                connection.recv(1)
        for guess, replayed in [("wrong", None), (secret, proof)]:
            connection, answer, _ = handshake(info, guess, replayed)
            with connection:
                assert answer == "denied"
                assert connection.recv(1) == b""
        job.fork(1, lambda: join(lambda _: info))
        job.results()


def test_a_rank_with_another_secret_is_told_so():
    def refused():
        with pytest.raises(plait.MismatchError, match="PLAIT_SECRET"):
            plait.init()

    def join():
        with plait.init() as context:
            assert_usable(context.world)

    with Job(2, **FORCED_TCP, PLAIT_SECRET="ours") as job:
        job.fork(0, join)
        job.fork(1, refused, PLAIT_SECRET="theirs").result()
        job.fork(1, join)
        job.results()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PLAIT_TRANSPORT", "udp"),
        ("PLAIT_SHM", "no"),
        ("PLAIT_IFNAME", "absent0"),
        *[("PLAIT_HOST_TIMEOUT", value) for value in ("1", "soon")],
        *[("PLAIT_LEADER", value) for value in ("node", "node:0", ":80", "::1:80", "node:70000")],
    ],
)
def test_a_malformed_variable_is_named(name, value):
    def main():
        with pytest.raises(plait.ArgumentError, match=f'{name} is "{value}"'):
            plait.init()

    with Job(2, **FORCED_TCP) as job:
        job.fork(0, main, **{name: value}).result()
