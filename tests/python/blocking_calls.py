"""Checks one blocking call while the rank that it waits for is frozen (SIGSTOP) or killed.

The call must show in `plait status`, end on Ctrl-C, end by its deadline, and end when that rank
dies. Its errors must name that rank. Each test_blocking_calls.py lists the calls of one API.
"""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

import plait
from plait.status._query import query_jobs
from ranks import HANG_TIMEOUT, Job, Latch, eventually

SHORT_TIMEOUT = 0.2


@dataclass
class BlockingCall:
    """`prepare(rank, timeout)` runs on every rank, and returns that rank's next action, or None.

    Once all ranks are prepared, `peer` is frozen or killed, and `waiter` runs its action: the call
    under test, which must wait for at most `timeout`. The other ranks run their actions at once.
    """

    prepare: Callable
    waiter: int = 0
    peer: int = 1
    size: int = 2
    timeout: float = SHORT_TIMEOUT
    has_deadline: bool = True
    ends_with_peer: bool = True
    error: type | None = None  # Expected instead of plait.TimeoutError and plait.PeerError.
    variables: dict = field(default_factory=dict)


def waits_of(process):
    """The waits that `plait status` lists for the process."""
    ranks = [rank for job in query_jobs() for rank in job.ranks if rank.pid == process.pid]
    return [wait for rank in ranks if rank.state == "waiting" for wait in rank.waits]


def await_waiting(process, peer):
    """Polls until `plait status` shows that the process waits for the rank `peer`."""

    def is_shown():
        assert not process.ended(), f"it did not wait:\n{process.output()}"
        return any(peer in wait["missing"] for wait in waits_of(process))

    eventually(is_shown, f"status to show the wait for rank {peer}")


def _start(job, call, timeout, expected):
    """Returns the waiter's and the peer's processes, once the peer is frozen."""
    prepared, frozen = Latch(call.size), Latch()

    def main():
        rank = int(os.environ["RANK"])
        action = call.prepare(rank, timeout)
        prepared.arrive(rank)
        if rank != call.waiter:
            if action is not None:
                action()
            return Latch().wait()
        frozen.wait()
        with pytest.raises(expected) as raised:
            action()
        blames = isinstance(raised.value, plait.TimeoutError | plait.PeerError)
        return str(raised.value), raised.value.ranks if blames else None

    processes = [job.fork(rank, main) for rank in range(call.size)]
    try:
        prepared.wait()
    except AssertionError:
        job.wait(0)  # Raises with the ranks' output.
    processes[call.peer].stop()
    frozen.arrive()
    return processes[call.waiter], processes[call.peer]


def _assert_blames_peer(call, waiter):
    text, ranks = waiter.result()
    assert f"rank {call.peer}" in text
    assert ranks is None or ranks == [call.peer], text


def _ends_by_its_deadline(job, call):
    waiter, _ = _start(job, call, call.timeout, call.error or plait.TimeoutError)
    _assert_blames_peer(call, waiter)


def _shows_in_status_and_ends_on_ctrl_c(job, call):
    waiter, _ = _start(job, call, 2 * HANG_TIMEOUT, KeyboardInterrupt)
    await_waiting(waiter, call.peer)
    waiter.send(signal.SIGINT)
    assert waiter.result() is not None


def _ends_when_the_peer_is_killed(job, call):
    waiter, peer = _start(job, call, 2 * HANG_TIMEOUT, call.error or plait.PeerError)
    await_waiting(waiter, call.peer)
    peer.kill()
    _assert_blames_peer(call, waiter)


def check_blocking_call(call):
    checks = [_shows_in_status_and_ends_on_ctrl_c]
    checks += [_ends_by_its_deadline] if call.has_deadline else []
    checks += [_ends_when_the_peer_is_killed] if call.ends_with_peer else []
    for check in checks:
        with Job(call.size, **call.variables) as job:
            check(job, call)
