"""`plait demo --chaos`: its plan, its display, its verdict, and one short run."""

import io
import os
import re
import signal
from pathlib import Path

import pytest
from rich.console import Console

from commands.test_run_signals import state
from plait.demo._chaos import compare
from plait.demo._chaos_plan import MIN_STEPS, count_rounds, plan_rounds
from plait.demo._chaos_view import RunView
from plait.launch._reaper_main import living_processes
from ranks import eventually


@pytest.mark.parametrize("ranks", [2, 3, 12])
@pytest.mark.parametrize("steps", [MIN_STEPS, 59, 240])
def test_each_round_leaves_a_survivor_and_time_to_return(ranks, steps):
    rounds = plan_rounds(count_rounds(steps), ranks, steps)
    assert 0 in rounds[0].victims
    for each in rounds:
        assert set(each.victims) < set(range(ranks))
        assert each.kill_step < each.waiting_steps[0] < each.waiting_steps[-1] - 2 < steps


@pytest.mark.parametrize(
    ("calm", "chaos", "status"), [("a", "a", 0), ("a", "b", 1), ("ab", "ab", 1), ("", "", 1)]
)
def test_only_one_hash_on_all_ranks_of_both_runs_passes(calm, chaos, status):
    output = io.StringIO()
    assert compare(set(calm), set(chaos), Console(file=output)) == status
    assert ("differ" in output.getvalue()) == bool(status)


@pytest.mark.parametrize(
    ("encoding", "timeline"), [("utf-8", "━━✕···━━━━"), ("ascii", "==x...====")]
)
def test_a_terminal_gets_a_timeline(encoding, timeline):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=output, force_terminal=True, color_system=None, width=80, _environ={})
    with RunView(console, 2, 10) as view:
        for step in range(10):
            view.show_step(1, step, 2.0)
            if step == 2:
                view.show_kill(0, 912, step)
            if step not in range(2, 6):
                view.show_step(0, step, 2.0)
    output.seek(0)
    shown = output.read()
    assert f"rank 0   {timeline}" in shown
    assert shown.endswith("\x1b[?25h")  # The cursor is back.


def test_rank_0_is_killed_and_returns_and_no_bit_changes(plait_command):
    pytest.importorskip("torch")
    result = plait_command("demo", "--chaos", "--ranks", 2, "--steps", MIN_STEPS)
    assert (result.returncode, result.stderr) == (0, b"")
    output = result.stdout.decode("ascii")
    assert "\x1b" not in output
    assert re.search(
        r"rank 0 is killed.*rank 0 is back.*step 20/20 .*1 kill, 1 return\n"
        r".*calm  ([0-9a-f]{64})\n  chaos \1\nThe weights are the same",
        output,
        re.DOTALL,
    ), output


def test_ctrl_c_leaves_no_process(start_plait):
    pytest.importorskip("torch")
    demo = start_plait("demo", "--chaos")

    def descendants():
        pids = [demo.pid]
        processes = list(living_processes())
        for pid in pids:
            pids += [each.pid for each in processes if each.parent == pid]
        return pids[1:]

    def imports_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    eventually(lambda: sum(map(imports_torch, descendants())) == 2, "the ranks to start")
    pids = descendants()
    os.killpg(demo.pid, signal.SIGINT)
    assert demo.communicate(timeout=60)[1] == b""
    assert demo.returncode == 130
    assert not any(map(state, pids))
