"""What the guard does after a finding, in each of its modes."""

import time

import pytest
import torch
import torch.distributed as dist

import plait.torch
from guard.backends import Backend, hanging_group, mock_group, needs_backends_in_python
from guard.jobs import WARN_EARLY, Weight, report_of, run, run_cleanly
from ranks import Latch, die, eventually


def mismatch(rank, group=None):
    """Gloo carries this out without a complaint."""
    x = torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32)
    dist.all_reduce(x, group=group)
    return x


def endless_call(rank):
    return dist.barrier(async_op=True) if rank else dist.all_reduce(torch.ones(1), async_op=True)


def stepped(outcomes):
    return [outcome.output.count("stepped") for outcome in outcomes]


def test_a_rank_that_only_got_data_from_a_mismatch_does_not_step():
    def body(rank):
        pair, others = dist.new_group([1, 2]), dist.new_group([2, 3])
        weight = Weight()
        if rank in (1, 2):
            mismatch(rank, pair)
        if rank in (2, 3):
            dist.all_reduce(torch.ones(1), group=others)
            weight.step()
        dist.barrier()

    outcomes = run(4, body)
    assert "(ranks 1-2)\n  rank 1: all_reduce(int32[4], sum)" in report_of(outcomes)
    assert stepped(outcomes) == [0] * 4


def test_the_root_of_a_broadcast_does_not_step_either():
    def body(rank):
        weight = Weight()
        dist.broadcast(torch.ones(4, dtype=torch.int32 if rank else torch.float32), 0)
        weight.step()

    outcomes = run(2, body)
    assert "ranks disagree" in report_of(outcomes)
    assert stepped(outcomes) == [0, 0]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_step_is_gated_after_its_closure(by_keyword):
    def body(rank):
        weight = Weight()
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):  # noqa: PT012
            if by_keyword:
                weight.step(closure=lambda: mismatch(rank))
            else:
                weight.step(lambda: mismatch(rank))
        return weight.value.item()

    assert [outcome.result for outcome in run(2, body)] == [0, 0]


def test_the_error_stays_until_the_default_group_is_made_anew(tmp_path):
    def body(rank):
        other = dist.new_group()
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):  # noqa: PT012
            mismatch(rank)
            plait.torch.verify_calls()
        for later in (Weight().step, lambda: dist.barrier(other)):
            with pytest.raises(dist.DistBackendError, match="ranks disagree"):
                later()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/again", rank=rank, world_size=2)
        dist.barrier()
        Weight().step()
        mismatch(rank)
        Weight().step()

    outcomes = run(2, body)
    assert "collective #2" in report_of(outcomes)
    assert stepped(outcomes) == [1, 1]


def test_a_mismatch_in_the_last_call_is_raised_when_the_group_is_destroyed():
    def body(rank):
        mismatch(rank)
        dist.destroy_process_group()

    assert "ranks disagree" in report_of(run(2, body))


def test_warn_only_reports():
    def body(rank):
        for _ in range(3):
            mismatch(rank)
            Weight().step()
        dist.barrier()

    outcomes = run(2, body, mode="warn")
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert stepped(outcomes) == [3, 3]
    assert outcomes[0].output.count("plait: warning: ranks disagree on collective #1") == 1
    assert outcomes[0].output.count("plait:") == 1


def test_strict_leaves_the_outputs_untouched(where):
    def body(rank):
        x = torch.full((8 if rank == 2 else 1000,), float(rank))
        with pytest.raises(dist.DistBackendError, match="ranks disagree"):
            dist.broadcast(x, 0)
        return x.unique().tolist()

    outcomes = run(3, body, where=where, mode="strict")
    assert [outcome.result for outcome in outcomes] == [[0], [1], [2]]


@pytest.mark.parametrize("later", [0, 1], ids=["send", "recv"])
def test_strict_moves_no_data_into_a_receive_that_does_not_fit(later):
    posted = Latch()

    def body(rank):
        x = torch.full((1000 if rank == 0 else 8,), float(rank))
        if rank == later:
            posted.wait()
        with pytest.raises(dist.DistBackendError, match="does not fit"):  # noqa: PT012
            work = dist.isend(x, 1) if rank == 0 else dist.irecv(x, 0)
            posted.arrive()
            work.wait()
        return x.unique().tolist()

    assert [outcome.result for outcome in run(2, body, mode="strict")] == [[0], [1]]


def test_a_rank_that_polls_is_freed_too():
    def body(rank):
        work = endless_call(rank)
        eventually(work.is_completed, "the call to end")
        work.wait()

    assert "ranks disagree" in report_of(run(2, body))


def test_a_future_fails_with_the_report():
    def body(rank):
        work = endless_call(rank)
        with pytest.raises(RuntimeError, match="ranks disagree"):
            work.get_future().wait()
        return True

    assert [outcome.result for outcome in run(2, body)] == [True, True]


@needs_backends_in_python
def test_a_rank_that_cannot_be_freed_ends_with_the_report():
    def body(rank):
        mismatch(rank, hanging_group(aborts=False))

    for outcome in run(2, body):
        assert outcome.exit_code == 1
        assert "rank 1: all_reduce(int32[4], sum)" in outcome.output
        assert "this rank ends, since it is stuck in a backend that did not abort" in outcome.output


@needs_backends_in_python
def test_a_backend_is_aborted_before_it_is_shut_down():
    class Slow(Backend):
        def abort(self):
            time.sleep(0.1)
            print("aborted")

        def shutdown(self):
            print("shut down")

    def body(rank):
        mismatch(rank, mock_group(Slow))
        dist.destroy_process_group()

    outcomes = run(2, body)
    assert "ranks disagree" in report_of(outcomes)
    assert all(outcome.output.endswith("aborted\nshut down\n") for outcome in outcomes), outcomes


@needs_backends_in_python
@pytest.mark.parametrize("gone", [0, 2], ids=["coordinator", "other"])
def test_a_backend_that_misses_a_death_is_aborted_and_other_groups_go_on(gone):
    passed = Latch(3)

    def body(rank):
        survivors = dist.new_group([r for r in range(3) if r != gone])
        group = hanging_group(aborts=True)
        dist.barrier()
        passed.arrive(rank)
        if rank == gone:
            passed.wait()  # Gloo may fail a barrier if a rank exits right after it.
            die()
        with pytest.raises(dist.DistBackendError, match=rf"rank {gone} \(.*\) died"):
            dist.all_reduce(torch.ones(1), group=group)
        dist.all_reduce(torch.ones(1), group=survivors)
        Weight().step()
        mismatch(rank, survivors)
        Weight().step()

    outcomes = run(3, body, **WARN_EARLY)
    del outcomes[gone]
    assert "ranks disagree on collective #2" in report_of(outcomes)
    assert stepped(outcomes) == [1, 1]


def test_a_rank_in_its_own_code_is_left_alone_until_its_next_call():
    def body(rank):
        pair = dist.new_group([0, 1])
        if rank < 2:
            mismatch(rank, pair)
            Weight().step()
        time.sleep(6)  # Longer than a stuck rank lives.
        print("saved", flush=True)
        dist.barrier()

    outcomes = run(3, body)
    assert "ranks disagree" in report_of(outcomes)
    assert "saved" in outcomes[2].output


def test_a_shrunk_default_group_is_guarded():
    def body(rank):
        dist.barrier()
        if rank == 0:
            die()
        with pytest.raises(dist.DistBackendError, match=r"rank 0 \(.*\) died"):
            dist.barrier()
        plait.torch.recover()
        pair = dist.new_group([0, 1], backend="gloo")
        dist.all_reduce(torch.ones(1))
        Weight().step()
        mismatch(dist.get_rank(), pair)
        Weight().step()

    outcomes = run(3, body, backend="plait")[1:]
    assert "rank 1: all_reduce(int32[4], sum)" in report_of(outcomes)
    assert stepped(outcomes) == [1, 1]


@pytest.mark.parametrize("mode", ["1", "strict"])
def test_the_guards_own_waits_cause_no_deadlock(mode):
    def body(rank):
        other = dist.new_group()
        x = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(x, async_op=True)
            Weight().step()
        dist.barrier(other)
        if rank == 1:
            work = dist.all_reduce(x, async_op=True)
        work.wait()
        dist.barrier()
        return x.item()

    assert run_cleanly(2, body, mode=mode) == [2, 2]
