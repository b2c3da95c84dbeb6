"""Each kind of finding, on real Gloo: on one host, and across hosts."""

import re
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import plait.torch
from guard.jobs import (
    WARN_EARLY,
    Weight,
    outcomes_of,
    report_of,
    run,
    run_cleanly,
    site,
    started,
)
from ranks import Latch, die, eventually

WORLD = 'group "default_pg" (ranks 0-2)'
ONES = torch.ones(12)

# What ranks 0 and 1 call, what rank 2 calls, and how the report words the two.
MISMATCHES = {
    "call": (
        lambda: dist.all_reduce(ONES),
        dist.barrier,
        "all_reduce(float32[12], sum)",
        "barrier()",
    ),
    "type": (
        lambda: dist.all_reduce(ONES),
        lambda: dist.all_reduce(ONES.int()),
        "all_reduce(float32[12], sum)",
        "all_reduce(int32[12], sum)",
    ),
    "count": (
        lambda: dist.broadcast(ONES, 0),
        lambda: dist.broadcast(torch.ones(20), 0),
        "broadcast(float32[12], root 0)",
        "broadcast(float32[20], root 0)",
    ),
    "reduction": (
        lambda: dist.all_reduce(ONES),
        lambda: dist.all_reduce(ONES, dist.ReduceOp.MAX),
        "all_reduce(float32[12], sum)",
        "all_reduce(float32[12], max)",
    ),
    "root": (
        lambda: dist.reduce(ONES, 0),
        lambda: dist.reduce(ONES, 1),
        "reduce(float32[12], sum, root 0)",
        "reduce(float32[12], sum, root 1)",
    ),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_ranks_that_differ_all_raise_and_none_steps(kind, where):
    usual, odd, usual_text, odd_text = MISMATCHES[kind]
    ready = Latch(3)

    def body(rank):
        weight = Weight()
        dist.barrier()  # before
        ready.arrive(rank)
        ready.wait()
        (odd if rank == 2 else usual)()
        weight.step()

    outcomes = run(3, body, where=where)
    # Gloo never fails a message that is under way when its connection closes. Rarely that leaves a
    # rank waiting, which the guard then ends.
    ended = [each for each in outcomes if "stuck in a backend that did not abort" in each.output]
    assert len(ended) <= 1, outcomes
    raised = [each for each in outcomes if each not in ended]
    lines = report_of(raised).splitlines()
    assert lines[0] == f"plait: ranks disagree on collective #2 of {WORLD}"
    assert re.fullmatch(rf"  ranks? [01].*: {re.escape(usual_text)} at {__file__}:\d+", lines[1])
    assert re.fullmatch(rf"  rank 2: {re.escape(odd_text)} at {__file__}:\d+", lines[2])
    assert lines[-1] == f"  the call before was barrier() at {site(body, 'before')}"
    assert not any("stepped" in outcome.output for outcome in outcomes)
    assert not any("timeout" in outcome.error for outcome in raised)
    printers = [rank for rank, each in enumerate(outcomes) if "ranks disagree" in each.output]
    assert printers == [rank for rank, each in enumerate(outcomes) if rank == 0 or each in ended]


def test_splits_that_differ_are_listed(where):
    def body(rank):
        expected = [2, 3, 2] if rank == 2 else [2, 2, 2]
        out = torch.zeros(sum(expected), 5)
        dist.all_to_all_single(out, torch.ones(6, 5), expected, [2, 2, 2])
        Weight().step()

    report = report_of(run(3, body, where=where))
    assert "all_to_all(float32[30])" in report
    assert report.endswith("\n  rank 1 sends 10 elements to rank 2, which expects 15")


def test_a_rank_that_gloo_aborts_is_explained_by_the_survivors(where):
    def body(rank):
        if rank == 1:  # The report waits a moment for it, so Gloo acts first.
            eventually(plait.torch.verify_calls, "the finding")
        dist.broadcast(torch.ones(8 if rank == 2 else 1000), 0)  # call
        Weight().step()

    *survivors, aborted = run(3, body, where=where)
    assert aborted.exit_code == -signal.SIGABRT
    line = f"\n  rank 2: broadcast(float32[8], root 0) at {site(body, 'call')}"
    assert line in report_of(survivors)
    assert line in aborted.output


def test_a_skipped_call_is_named(where):
    def body(rank):
        for step in range(5):
            dist.all_reduce(torch.ones(4))
            if (rank, step) != (1, 3):
                dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)  # skipped
            dist.barrier()

    report = report_of(run(3, body, where=where))
    assert report.startswith(f"plait: ranks disagree on collective #11 of {WORLD}")
    call = f"all_reduce(float32[1], max) at {site(body, 'skipped')}"
    assert f"\n  rank 1 may have skipped {call}\n" in report


def test_a_skipped_call_of_the_same_shape_takes_the_check_of_call_sites(where):
    def body(rank):
        if rank == 2:
            dist.all_reduce(ONES)  # accuracy
        else:
            dist.all_reduce(ONES)  # loss
        Weight().step()

    run_cleanly(3, body, where=where)
    report = report_of(run(3, body, where=where, PLAIT_CHECK_CALL_SITES=1))
    assert f"rank 2: all_reduce(float32[12], sum) at {site(body, 'accuracy')}" in report
    assert site(body, "loss") in report
    assert "only the lines differ" in report


def test_a_send_that_differs_from_its_receive(where):
    def body(rank):
        if rank == 1:
            dist.send(torch.ones(4), 2, tag=7)  # send
        elif rank == 2:
            dist.recv(torch.ones(8), 1, tag=7)  # recv
        dist.barrier()
        Weight().step()

    outcomes = run(3, body, where=where)
    assert report_of(outcomes) == (
        f"plait: a send does not fit its receive in {WORLD}\n"
        f"  rank 1: send(float32[4], to rank 2, tag 7) at {site(body, 'send')}\n"
        f"  rank 2: recv(float32[8], from rank 1, tag 7) at {site(body, 'recv')}"
    )
    assert not any("stepped" in outcome.output for outcome in outcomes)


def test_a_receive_from_any_rank_is_compared_with_the_send_that_it_got():
    def body(rank):
        dist.send(ONES.int(), 1) if rank == 0 else dist.recv(ONES)
        Weight().step()

    assert "rank 1: recv(float32[12], from rank 0)" in report_of(run(2, body))


def test_a_send_that_no_receive_takes(where):
    def body(rank):
        dist.send(ONES, 1, tag=1) if rank == 0 else dist.recv(ONES, 0, tag=2)

    report = report_of(run(2, body, where=where, **WARN_EARLY))
    assert "rank 0 waits for rank 1 in send(float32[12], to rank 1, tag 1)" in report
    assert "rank 1 waits for rank 0 in recv(float32[12], from rank 0, tag 2)" in report
    assert report.endswith("no receive fits the send of rank 0")


def test_a_cycle_across_groups_names_the_groups_and_frees_all_ranks(where):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        first = "tp" if rank in (0, 3) else "dp"
        dist.all_reduce(ONES, group=mesh.get_group(first))  # call

    call = f"all_reduce(float32[12], sum) at {site(body, 'call')}, collective #1 of group"
    assert report_of(run(4, body, where=where, **WARN_EARLY)) == (
        "plait: ranks wait for one another\n"
        f'  rank 0 waits for rank 1 in {call} "mesh_tp" (ranks 0-1)\n'
        f'  rank 1 waits for rank 3 in {call} "mesh_dp" (ranks 1, 3)\n'
        f'  rank 3 waits for rank 2 in {call} "mesh_tp" (ranks 2-3)\n'
        f'  rank 2 waits for rank 0 in {call} "mesh_dp" (ranks 0, 2)'
    )


def test_a_cycle_through_the_wait_of_ddps_reducer():
    def body(rank):
        other = dist.new_group(group_desc="metrics")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        if rank == 0:
            try:
                model(torch.ones(4)).sum().backward()  # backward
            except RuntimeError as error:  # The reducer passes on only the text.
                raise dist.DistBackendError(str(error)) from error
        dist.barrier(other)

    for outcome in run(2, body, **WARN_EARLY):
        call = f"all_reduce(float32[20], sum) at {site(body, 'backward')}"
        assert f"rank 0 waits for rank 1 in {call}" in outcome.error
        assert 'collective #1 of group "metrics" (ranks 0-1)' in outcome.error


@pytest.mark.parametrize("gone", [0, 2], ids=["coordinator", "other"])
@pytest.mark.parametrize(("end", "words"), [(die, "died"), (lambda: None, "left the job")])
def test_a_rank_that_is_gone_is_named(where, gone, end, words):
    passed = Latch(3)

    def body(rank):
        dist.barrier()
        passed.arrive(rank)
        if rank == gone:
            passed.wait()  # Gloo may fail a barrier if a rank exits right after it.
            return end()
        return dist.all_reduce(ONES)  # call

    for rank, outcome in enumerate(run(3, body, where=where)):
        if rank != gone:
            assert outcome.error.startswith(
                f"plait: rank {rank} cannot finish all_reduce(float32[12], sum) at "
                f"{site(body, 'call')}, collective #2 of {WORLD}\n"
            )
            assert re.search(rf"\n  rank {gone} \(host .*, pid \d+\) {words}", outcome.error)


@pytest.mark.parametrize("late", [0, 2], ids=["coordinator", "other"])
@pytest.mark.parametrize("frozen", [False, True], ids=["busy", "frozen"])
def test_an_absent_rank_is_named_and_may_still_come(where, late, frozen):
    ready, go, come = Latch(3), Latch(), Latch()

    def body(rank):
        ready.arrive(rank)
        (come if rank == late else go).wait()
        x = torch.ones(1)
        dist.all_reduce(x)  # call
        Weight().step()
        dist.barrier()
        return x.item()

    with started(3, body, where=where, **WARN_EARLY) as job:
        ready.wait()
        if frozen:
            job.processes[late].stop()
        go.arrive()
        call = re.escape(f"all_reduce(float32[1], sum) at {site(body, 'call')}")
        warning = rf'warning: collective #1 of group "default_pg": .* {call} for .*rank {late} \('
        eventually(lambda: any(re.search(warning, p.output()) for p in job.processes), warning)
        job.processes[late].send(signal.SIGCONT)
        come.arrive()
        assert [outcome.result for outcome in outcomes_of(job)] == [3, 3, 3]


def test_the_backends_own_timeout_comes_with_the_missing_rank():
    done = Latch()

    def body(rank):
        group = dist.new_group()
        if rank == 1:
            return done.wait()
        c10d._set_pg_timeout(timedelta(seconds=1), group)
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier(group)
        return done.arrive()

    first, _ = run(2, body)
    assert re.search(r"rank 0 gave up barrier\(\).*while it waited for rank 1 \(", first.output)


def test_a_rank_that_is_always_last_is_named_with_its_lead(where):
    def body(rank):
        for _ in range(50):
            if rank == 2:
                time.sleep(0.06)
            dist.all_reduce(ONES)
            dist.all_reduce(ONES)

    outcomes = run(3, body, where=where, PLAIT_WARN_AFTER=1)
    assert [outcome.error for outcome in outcomes] == [None] * 3
    found = re.findall(
        rf"rank (\d) \(.*\) is a straggler in {re.escape(WORLD)}: .* by ([\d.]+) ms",
        outcomes[0].output,
    )
    assert {rank for rank, _ in found} == {"2"}, outcomes[0].output
    assert float(found[0][1]) > 30
