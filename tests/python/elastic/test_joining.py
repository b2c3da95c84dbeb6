"""Ranks join a running job, or return to it, and get its state."""

import gc
import os
import signal

import pytest
import torch

import plait
from elastic.faults import before_call, fail_after_sum
from elastic.jobs import (
    STEPS,
    Training,
    assert_calm,
    exit_status_of,
    open_job,
    set_floor,
    start,
)
from plait.torch._elastic import membership, transfer
from ranks import Latch, await_stopped, die, eventually, freeze, held_resources, process_state


def member(at_step, newcomers=1, prepare=lambda rank, training: None, **options):
    """A rank that lets newcomers in after `at_step`."""

    def main(rank):
        training = Training(**options)
        prepare(rank, training)
        return training.run(
            before=lambda step: step == at_step and training.await_newcomers(newcomers)
        )

    return main


def add(job, main):
    return start(job, None, lambda _: Training.newcomers_wanted.wait() or main(), PLAIT_JOIN_ONLY=1)


def test_newcomers_start_where_the_job_is():
    def newcomer():
        torch.set_num_threads(2)
        training = Training(first_seed=9, width=2000)  # So wide that arrays go in several pieces.
        assert (training.trainer.step, torch.get_num_threads()) == (5, 1)
        assert list(training.trainer.steps(3)) == list(training.trainer.steps(5)) == []
        return training.run()

    with pytest.MonkeyPatch.context() as patch, open_job(2) as job:
        patch.setattr(transfer, "_SMALL_BYTES", 100)
        patch.setattr(transfer, "_PIECE_BYTES", 10_000)
        patch.setattr(transfer, "_BYTES_IN_FLIGHT", 30_000)
        for rank in range(2):
            start(job, rank, member(4, newcomers=2, width=2000))
            add(job, newcomer)
        outcomes = job.results(killed=[])
    assert_calm(outcomes, width=2000)
    assert list(outcomes[1].losses) == list(range(5, STEPS))
    for outcome in outcomes:
        events = [(event.kind, event.step, event.ranks, event.size) for event in outcome.events]
        assert events == [("joined", 5, (2, 3), 4)]


def test_rank_0_is_replaced_by_the_same_command():
    def main(rank):
        training = Training()

        def before(step):
            if (rank, step) == (0, 2):
                die()
            if step == 4:
                training.await_newcomers()

        return training.run(before=before)

    with open_job(2) as job:
        start(job, 0, main)
        start(job, 1, main)
        Training.newcomers_wanted.wait()
        start(job, 0, main)
        outcomes = job.results(killed=[0])
    assert_calm(outcomes)
    assert outcomes[1].kinds == ["lost", "joined"]


def test_a_dropped_rank_returns():
    def main(rank):
        training = Training()

        def before(step):
            set_floor(0.3 if (rank, step) == (1, 4) else 60)
            if (rank, step) == (0, 4):
                freeze()
            if (rank, step) == (1, 4):
                await_stopped(frozen.pid)
            if (rank, step) == (1, 7):
                dropped.arrive()
                training.await_newcomers()

        return training.run(before=before)

    dropped = Latch()
    with open_job(2) as job:
        frozen = start(job, 0, main)
        start(job, 1, main)
        dropped.wait()
        frozen.send(signal.SIGCONT)
        outcomes = job.results(killed=[])
    assert_calm(outcomes)
    assert list(outcomes[0].losses) == [0, 1, 2, 3, 4, 8, 9, 10, 11]
    assert [each.kinds for each in outcomes] == [["left_out", "joined"], ["dropped", "joined"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 5}, r"parameter '0.weight' is float32\[16, 6\] in the job, and float32\[5, 6\]"),
        ({"shards": 4}, "shards is 8 in the job, and 4 on the newcomer"),
        (None, "ranks disagree"),
    ],
)
def test_a_newcomer_with_another_program_is_refused(options, cause):
    def stranger():
        with pytest.raises(plait.MismatchError, match=cause):
            Training(**options) if options else plait.init().world.barrier()

    with open_job(2) as job:
        for rank in range(2):
            start(job, rank, member(3))
        add(job, stranger)
        outcomes = job.results(killed=[])[:2]
    assert_calm(outcomes)
    assert [outcome.size for outcome in outcomes] == [2, 2]
    assert {kind for outcome in outcomes for kind in outcome.kinds} <= {"refused"}


def die_while_copying():
    """Dies with the index sent, or received, and most arrays not."""
    pieces = transfer._pieces

    def first_piece_only(*arguments):
        yield pieces(*arguments)[0]
        die()

    transfer._pieces = first_piece_only


@pytest.mark.parametrize("victim", ["source", "newcomer", "member in the grow"])
def test_a_rank_dies_while_another_joins(victim, monkeypatch):
    monkeypatch.setattr(transfer, "_SMALL_BYTES", 100)
    monkeypatch.setattr(transfer, "_BYTES_IN_FLIGHT", 0)

    def main(rank):
        training = Training()
        if (victim, rank) == ("source", 0):
            die_while_copying()
        if (victim, rank) == ("member in the grow", 0):
            before_call(membership.Membership, "_regroup", die)

        def before(step):
            is_missing = victim != "newcomer" and training.trainer.size == 1
            if step == 3 or (step == 6 and is_missing):
                training.await_newcomers()

        return training.run(before=before)

    def newcomer():
        if victim == "newcomer":
            die_while_copying()
        return Training(first_seed=9).run()

    with open_job(2) as job:
        for rank in range(2):
            start(job, rank, main)
        add(job, newcomer)
        outcomes = job.results(killed=[2 if victim == "newcomer" else 0])
    assert_calm(outcomes)
    assert outcomes[1].size == 2


def test_a_failed_sum_meets_a_grow():
    def main(rank):
        training = Training()
        if rank == 1:
            fail_after_sum(training, 3, growing.wait)
        else:
            before_call(membership.Membership, "_regroup", growing.arrive)

        def before(step):
            if step == 3 or (step == 6 and training.trainer.size == 2):
                training.await_newcomers()

        return training.run(before=before)

    growing = Latch()
    with open_job(2) as job:
        for rank in range(2):
            start(job, rank, main)
        add(job, lambda: Training(first_seed=9).run())
        assert_calm(job.results(killed=[]))


@pytest.mark.parametrize("saves", [False, True])
def test_half_a_state_is_not_used_when_its_only_holder_dies(saves, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_SMALL_BYTES", 100)
    monkeypatch.setattr(transfer, "_BYTES_IN_FLIGHT", 0)
    options = {"checkpoint": tmp_path} if saves else {}

    def prepare(_rank, training):
        training.run(2)
        die_while_copying()

    with open_job(1) as job:
        start(job, 0, member(4, prepare=prepare, **options))
        add(job, lambda: Training(**options).run())
        _, outcome = job.results(killed=[0])
    assert_calm([outcome])
    assert min(outcome.losses) == (2 if saves else 0)
    assert outcome.kinds == ["resumed"]
    assert "no rank has the job's state any more" in outcome.events[0].message


def test_a_rank_that_waits_to_join_exits_at_once_on_sigterm():
    def main(_rank):
        Training().await_newcomers()
        waits.arrive()
        Latch().wait()

    waits = Latch()
    with open_job(1) as job:
        start(job, 0, main)
        newcomer = add(job, lambda: exit_status_of(Training))
        waits.wait()
        newcomer.send(signal.SIGTERM)
        assert newcomer.result() == 143


def test_a_member_keeps_nothing_of_those_that_came_and_went():
    rounds = 8

    def main(_rank):
        gc.disable()  # No cycle may hold an old group.
        training, held = Training(on_change=lambda _: None), []

        def before(step):
            if step % 4 == 3:
                # held_resources() would collect garbage.
                descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
                held.append(descriptors)
            if step % 4 == 0:
                turns[step // 4].arrive()
                training.await_newcomers()

        outcome = training.run(4 * rounds, before)
        eventually(lambda: held_resources()["descriptors"] <= min(held[:3]) + 2, "old connections")
        assert min(held[-3:]) <= max(held[:3]), held
        return outcome

    def visitor():
        Training().run(4 * rounds, lambda step: step % 4 == 2 and die())

    turns = [Latch() for _ in range(rounds)]
    with open_job(1) as job:
        stayer = start(job, 0, main)
        for turn in turns:
            turn.wait()
            add(job, visitor)
        job.wait()
        assert_calm([stayer.result()], 4 * rounds)


def test_a_frozen_member_is_dropped_while_a_newcomer_waits_for_the_state():
    def prepare(rank, _training):
        if rank == 0:
            before_call(transfer, "send_state", freeze)

    def newcomer():
        original = transfer.receive_state

        def impatient(group, source, timeout):
            if group.size == 3:
                await_stopped(frozen.pid)
            return original(group, source, 0.1 if group.size == 3 else timeout)

        transfer.receive_state = impatient
        return Training(first_seed=9).run()

    def main(rank):
        def shorten_shrink():
            if rank == 1 and process_state(frozen.pid) == "T":
                set_floor(0.5)

        before_call(membership.Membership, "_regroup", shorten_shrink)
        before_call(membership.Membership, "_adopt", lambda: set_floor(60))
        return member(3, prepare=prepare)(rank)

    with open_job(2) as job:
        frozen = start(job, 0, main)
        others = [start(job, 1, main), add(job, newcomer)]
        outcomes = [process.result() for process in others]
    assert_calm(outcomes)
    assert outcomes[0].kinds == ["dropped", "joined"]
