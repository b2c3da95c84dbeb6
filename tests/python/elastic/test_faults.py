"""Ranks die, freeze and leave, and those that remain end with the bits of a calm run."""

import multiprocessing
import signal

import pytest

import plait
from elastic.faults import before_call, fail_after_sum
from elastic.jobs import STEPS, Training, assert_calm, exit_status_of, run, set_floor, start
from plait.torch._elastic import gradients, membership, step, transfer
from ranks import Job, Latch, await_stopped, die, eventually, freeze


def test_ranks_die_until_one_is_left():
    def main(rank):
        training = Training()
        if rank == 0:
            training.in_loss = lambda *place: place == (2, 1) and die()
        if rank == 2:
            before_call(
                gradients.GradientSum, "reduce", lambda: training.trainer.step == 5 and die()
            )
        outcome = training.run(before=lambda step: (rank, step) == (1, 8) and die())
        assert plait.init().world is training.trainer.group
        return outcome

    outcomes = run(4, main, killed=[0, 1, 2])
    assert_calm(outcomes)
    events = [(e.kind, e.step, e.ranks, e.size) for e in outcomes[3].events]
    assert [(kind, ranks, size) for kind, _, ranks, size in events] == [
        ("lost", (0,), 3),
        ("lost", (1,), 2),
        ("lost", (0,), 1),
    ]
    assert len(outcomes[3].losses) == STEPS


def test_a_survivor_shrinks_between_two_shards_and_keeps_its_sum():
    def main(rank):
        training, sizes = Training(on_change=None), []

        def in_loss(*place):
            if place[0] == 3:
                sizes.append(training.trainer.size)
            if place == (3, 0) and training.trainer.size == 2:
                started.arrive()
                eventually(training.trainer.group.failed_ranks, "the death")
            if place == (3, 4) and rank == 1:
                started.wait()
                die()

        training.in_loss = in_loss
        outcome = training.run()
        assert [shard for step, shard in training.calls if step == 3] == list(range(8))
        assert sizes == [2] + [1] * 7
        return outcome

    started = Latch()
    with Job(2) as job:
        first, second = (start(job, rank, main) for rank in range(2))
        assert_calm(job.results(killed=[1]))
        assert first.output().startswith(f"plait: step 3: rank 1 (pid {second.pid} on ")
        assert first.output().count("\n") == 1


@pytest.mark.parametrize(
    ("behind", "failing_step", "dies_catching_up"),
    [([0], 4, None), ([1, 2], 4, None), ([0, 1, 2], 4, 1), ([0, 2], STEPS - 1, None)],
)
def test_ranks_that_are_a_step_behind_catch_up(behind, failing_step, dies_catching_up):
    def main(rank):
        training = Training()

        def on_failure():
            for latch in (done[other] for other in range(4) if other not in behind):
                latch.wait()
            if rank == dies_catching_up:
                training.in_loss = lambda *_: die()

        if rank in behind:
            fail_after_sum(training, failing_step, on_failure)
        else:
            before_call(
                gradients.GradientSum,
                "assign",
                lambda: training.trainer.step == failing_step and done[rank].arrive(),
            )
        outcome = training.run()
        assert len(outcome.losses) == STEPS
        repeats = sum(step == failing_step for step, _ in training.calls) > 2
        assert repeats == (rank in behind)
        return outcome

    done = [Latch() for _ in range(4)]
    assert_calm(run(4, main, killed=[] if dies_catching_up is None else [dies_catching_up]))


@pytest.mark.parametrize(
    ("owner", "name"), [(membership.Membership, "_regroup"), (membership, "gather_records")]
)
def test_a_second_rank_dies_during_the_recovery(owner, name):
    def main(rank):
        training = Training()
        if rank == 0:
            before_call(owner, name, die)
        return training.run(before=lambda step: (rank, step) == (3, 4) and die())

    assert_calm(run(4, main, killed=[0, 3]))


def test_rank_0_dies_at_the_start_and_another_at_the_end():
    def main(rank):
        if rank == 0:
            before_call(transfer, "send_state", die)
        if rank == 1:
            before_call(step.StepProtocol, "end", die)
        return Training().run()

    assert_calm(run(3, main, killed=[0, 1]))


def test_a_frozen_rank_is_dropped_and_finishes_its_step_alone():
    def main(rank):
        training = Training()

        def before(step):
            if (rank, step) == (1, 5):
                await_stopped(frozen.pid)
                set_floor(0.3)
            if (rank, step) == (0, 5):
                freeze()

        if rank == 1:
            return training.run(before=before)
        with pytest.raises(plait.PeerError, match=r"gone on without this rank.*--restart"):
            training.run(before=before)
        return training.outcome()

    with Job(2) as job:
        frozen = start(job, 0, main)
        outcome = start(job, 1, main).result()
        assert_calm([outcome])
        assert outcome.kinds == ["dropped"]
        frozen.send(signal.SIGCONT)
        assert_calm([frozen.result()], steps=6)
        assert frozen.result().kinds == ["left_out"]


def test_after_sigterm_a_rank_leaves_at_the_end_of_its_step():
    def main(rank):
        heard = []

        def earlier(*_):
            heard.append(training.trainer.step)

        signal.signal(signal.SIGTERM, earlier)
        training = Training()
        if rank == 0:
            training.in_loss = lambda *place: place == (4, 0) and signal.raise_signal(15)
        status = exit_status_of(training.run)
        assert (status, heard) == ((143, [4]) if rank == 0 else (None, []))
        assert signal.getsignal(signal.SIGTERM) is earlier
        assert len(training.calls) == len(set(training.calls))  # No work was lost.
        return training.outcome()

    leaver, *others = run(3, main)
    assert_calm([leaver], steps=5)
    assert_calm(others)
    assert [(event.kind, event.step) for event in others[0].events] == [("left", 5)]


def test_the_last_ranks_save_before_they_leave(tmp_path):
    def leave(_rank):
        training = Training(checkpoint=tmp_path)
        training.in_loss = lambda step, _: step == 6 and signal.raise_signal(signal.SIGTERM)
        return exit_status_of(training.run), [path.name for path in tmp_path.iterdir()]

    assert run(2, leave) == [(143, ["elastic-000000007.safetensors"])] * 2
    assert_calm(run(3, lambda _: Training(checkpoint=tmp_path).run()))


def test_sigterm_still_ends_a_forked_worker_and_a_loop_that_was_left():
    def main(_rank):
        for _ in Training().trainer.steps(1):
            ready = Latch()
            worker = multiprocessing.get_context("fork").Process(
                target=lambda ready=ready: ready.arrive() or Latch().wait()
            )
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
            signal.raise_signal(signal.SIGTERM)
            print("still running")
            break

    with Job(1) as job:
        process = start(job, 0, main)
        eventually(process.ended, "the end")
        assert (process.exit_code, process.output()) == (-signal.SIGTERM, "still running\n")
