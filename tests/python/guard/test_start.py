"""The ways to turn the guard on, and what it says when it cannot start."""

import json
import os
import sys

import pytest
import torch
import torch.distributed as dist

import live_status
import plait.torch
from guard.jobs import Weight, outcomes_of, report_of, run, run_cleanly, site, started
from ranks import Latch, eventually, run_command

# It knows nothing of Plait, and neither steps nor destroys its group.
SCRIPT = """
import torch
from torch.distributed import all_reduce, get_rank, init_process_group

init_process_group("gloo")
all_reduce(torch.ones(4, dtype=torch.int32 if get_rank() else torch.float32))
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
TORCHRUN += [
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]


@pytest.mark.parametrize(
    ("launcher", "setting"),
    [(TORCHRUN, "1"), ([sys.executable, "-m", "plait", "run", "-n", 2, "--guard"], None)],
    ids=["torchrun", "plait run"],
)
def test_an_unchanged_script_is_guarded_and_fails(launcher, setting, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    status, output = run_command(
        *launcher, script, check=False, PLAIT_GUARD=setting, GLOO_SOCKET_IFNAME="lo"
    )
    assert status == 1, output
    assert f"rank 1: all_reduce(int32[4], sum) at {script}:6" in output


def test_forked_workers_fail_too(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import torch, torch.distributed as dist

def work(rank):
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
""")
    status, output = run_command(
        sys.executable, script, check=False, PLAIT_GUARD=1, GLOO_SOCKET_IFNAME="lo"
    )
    assert status == 1, output
    assert "ranks disagree" in output


def test_without_the_variable_nothing_is_loaded_and_a_wrong_value_is_refused():
    code = """
import os, sys, torch, torch.distributed as dist
assert ("plait.torch._guard" in sys.modules) == ("PLAIT_GUARD" in os.environ)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
assert "libplait" not in open("/proc/self/maps").read()
assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
"""
    run_command(sys.executable, "-c", code, GLOO_SOCKET_IFNAME="lo")
    _, output = run_command(
        sys.executable, "-c", code, check=False, PLAIT_GUARD="yes", GLOO_SOCKET_IFNAME="lo"
    )
    assert 'plait: PLAIT_GUARD is "yes", but must be 0, 1, warn or strict' in output


def test_groups_from_before_and_after_are_guarded():
    def body(rank, name):
        groups = {"before": dist.new_group(group_desc="before")}
        dist.barrier(groups["before"])
        plait.torch.guard()
        plait.torch.guard()
        with pytest.raises(plait.ArgumentError, match='already runs in the mode "1"'):
            plait.torch.guard("warn")
        groups["after"] = dist.new_group(group_desc="after")
        dist.all_reduce(
            torch.ones(1, dtype=torch.int32 if rank else torch.float32), group=groups[name]
        )
        Weight().step()

    for name in ("before", "after"):
        report = report_of(run(2, lambda rank, name=name: body(rank, name), mode=None))
        assert f'collective #1 of group "{name}"' in report


@pytest.mark.parametrize("mode", ["1", "warn"])
def test_a_rank_that_did_not_ask_for_the_guard_is_named(mode):
    def body(rank):
        try:
            if rank == 0:
                plait.torch.guard(mode)
        finally:
            dist.barrier()

    first, _ = run(2, body, mode=None, PLAIT_TIMEOUT=0.3)
    text = first.error if mode == "1" else first.output
    assert ("the guard cannot start" if mode == "1" else "the guard is off") in text
    assert "for rank 1 to start the guard, which every rank must ask for" in text


def test_a_fake_default_group_says_that_the_guard_is_off():
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    (outcome,) = run(1, lambda _: dist.barrier(), backend="fake")
    assert 'the guard is off, since the default group of the backend "fake"' in outcome.output


def test_a_forked_child_leaves_its_parents_guard_alone():
    def body(_rank):
        dist.barrier()
        if (child := os.fork()) == 0:
            Weight().step()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        Weight().step()
        dist.barrier()

    run_cleanly(2, body)


def test_status_shows_the_call_and_its_line():
    go = Latch()

    def body(rank):
        for _ in range(3):
            dist.barrier()
        if rank == 1:
            go.wait()
        dist.all_reduce(torch.ones(3))  # call
        dist.barrier()

    with started(2, body) as job:
        waits, counts = [], []

        def shows_the_wait():
            found = json.loads(live_status.status(job.processes[0], "--json"))["jobs"]
            waits[:] = [
                wait for each in found for wait in each["ranks"][0]["waits"] if wait["call"]
            ]
            counts[:] = [rank["collectives"] for each in found for rank in each["ranks"]]
            return waits and waits[0]["missing"] == [1]

        eventually(shows_the_wait, "status to show the wait")
        go.arrive()
        assert [outcome.error for outcome in outcomes_of(job)] == [None, None]
    assert (waits[0]["call"], waits[0]["group"]) == ("all_reduce(float32[3], sum)", "default_pg")
    assert counts == [4, 3]
    assert waits[0]["call_site"] == site(body, "call")


def test_the_trace_has_the_backends_calls(tmp_path):
    def body(_rank):
        dist.all_reduce(torch.ones(3))
        dist.barrier()

    run_cleanly(2, body, PLAIT_TRACE=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    assert {e["pid"] for e in events if e["name"] == "all_reduce(float32[3], sum)"} == {0, 1}
