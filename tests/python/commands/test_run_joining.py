"""`plait run --restart`, `--listen` and `--join` with growing jobs, and the manual's recipes."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from manual import code_block
from plait.launch import run_ranks
from ranks import clean_environment, eventually

GROWING = """
    import numpy as np, plait
    COUNT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def grow_to(group, size):
        while group.size < size:
            group = group.grow()
            time.sleep(0.01)
        return group
"""


def test_a_stopped_member_is_killed_once_all_others_have_failed(script, capfd):
    program = script(f"""{GROWING}
    world = plait.init().world
    world.barrier()
    if COUNT == 0 and RANK == 1:
        write_pid("stopped")
        os.kill(os.getpid(), signal.SIGSTOP)
    elif COUNT == 0:
        stat = f"/proc/{{read_pid('stopped')}}/stat"
        while open(stat).read().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.005)
        os._exit(3)
    """)
    assert run_ranks([program], 2, restart=True) == 0
    assert "ending rank 1, which is stopped while all others have failed" in capfd.readouterr().err


@pytest.mark.parametrize("tcp", [False, True])
def test_a_replacement_of_rank_0_joins_and_is_waited_for(script, capfd, tcp):
    """It outlasts a replacement that waits to join, and one that has not even asked."""
    program = script(f"""{GROWING}
    if COUNT and RANK > 1:
        write_pid(f"late{{RANK}}")
        hang() if RANK == 2 else read_pid("grown")
    ctx = plait.init()
    group = ctx.world
    if not ctx.joined:
        group = group.shrink()  # Connects every pair, so that rank 1 has proof of each death.
        write_pid(f"rank{{RANK}}")
        for rank in range(4):
            read_pid(f"rank{{rank}}")
        if RANK != 1:
            os.kill(os.getpid(), signal.SIGKILL)
        group = grow_to(group.shrink([0, 2, 3]), 2)
    if RANK == 1:
        write_pid("grown")
        read_pid("late2")
        until(lambda: group.waiting)
    else:
        wait_until_reaped("late2")
        wait_until_reaped("late3")
        print("saved", ctx.joined, group.rank, group.size)
    """)
    env = {"PLAIT_SHM": "0", "PLAIT_TRANSPORT": "tcp", "PLAIT_IFNAME": "lo"} if tcp else {}
    assert run_ranks([program], 4, restart=True, env=env) == 0
    out, err = capfd.readouterr()
    assert out == "[0] saved True 1 2\n", err
    assert sorted(re.findall(r"ending rank (\d), which is not in it", err)) == ["2", "3"]


def test_a_rank_that_was_left_out_does_not_hold_the_launcher(script, capfd):
    """But one that a subgroup has lost is still in the job. A shell stands between them."""
    program = script(f"""{GROWING}
    world = plait.init().world
    write_pid(f"rank{{RANK}}")
    if RANK == 2:
        time.sleep(600)
    read_pid("rank2")
    world = world.shrink([2])
    if RANK == 3:
        sys.exit(wait_until_reaped("rank2"))
    pair = world.subgroup([0, 1])
    if RANK == 1:
        read_pid("paired")
        pair.shrink([0])
    else:
        write_pid("paired")
        wait_until_reaped("rank2")
        print("saved")
    """)
    command = ["sh", "-c", f"{sys.executable} {program}; exit $?"]
    assert run_ranks(command, 4, restart=True) == 0
    out, err = capfd.readouterr()
    assert out == "[0] saved\n"
    assert re.findall(r"ending rank (\d)", err) == ["2"]


def test_ranks_that_were_restarted_unequally_often_start_a_job(script, capfd):
    """One dies before the start. Later all die, since this script never shrinks or grows."""
    program = script(f"""{GROWING}
    if (RANK, COUNT) == (1, 0):
        sys.exit(1)
    ctx = plait.init(timeout=60)
    if (RANK, COUNT) == (1, 1):
        read_pid("started")
        sys.exit(1)
    write_pid("started") if RANK == 0 else None
    ctx.world.barrier()
    print(COUNT, ctx.joined)
    """)
    assert run_ranks([program], 2, restart=True) == 0
    assert sorted(capfd.readouterr().out.splitlines()) == ["[0] 1 False", "[1] 2 False"]


@pytest.mark.parametrize("first", [0, 1])
def test_a_member_that_fails_after_its_last_call_fails_the_launcher(script, capfd, first):
    program = script(f"""{GROWING}
    plait.init().world.barrier()
    write_pid(f"rank{{RANK}}")
    if RANK != {first}:
        wait_until_reaped("rank{first}")
    sys.exit(7 if RANK == 0 else 0)
    """)
    assert run_ranks([program], 2, restart=True) == 7
    assert "the job has finished, but rank 0" in capfd.readouterr().err


def test_sigterm_spares_the_children_of_a_member_until_it_has_ended(script, capfd):
    program = script(f"""{GROWING}
    import subprocess
    plait.init()
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    os.kill({os.getpid()}, signal.SIGTERM)  # The launcher.
    until(lambda: signals)
    print(child.communicate(b"still here")[0].decode(), child.returncode)
    sys.exit(143)
    """)
    assert run_ranks([program], 1, restart=True) == 143
    assert capfd.readouterr().out == "[0] still here 0\n"


def test_the_library_writes_only_to_the_launchers_file(tmp_path):
    other = tmp_path / "other"
    other.write_text("precious")
    env = clean_environment() | {
        "PLAIT_JOIN": os.urandom(8).hex(),
        "PLAIT_MEMBERS_FILE": str(other),
    }
    subprocess.check_call([sys.executable, "-c", "import plait; plait.init()"], env=env)
    assert other.read_text() == "precious"


def recipe(scheduler, port):
    """The manual's shell lines, for one rank on this host."""
    if scheduler == "slurm":
        text = "SLURM_CPUS_PER_TASK=8\n" + code_block("slurm.md", "--listen")
    else:
        block = code_block("clusters.md", "--listen")
        text = textwrap.dedent(re.search(r"- \|\n(.*?)\n +env:", block, re.DOTALL)[1])
    return (
        text.replace("-n 8", "-n 1").replace("29400", str(port)).replace("elastic:", "127.0.0.1:")
    )


@pytest.mark.parametrize("scheduler", ["slurm", "kubernetes"])
def test_the_recipes_survive_the_loss_of_the_listening_host(script, tmp_path, scheduler):
    program = script(f"""{GROWING}
    ctx = plait.init()
    me = os.environ["JOB_COMPLETION_INDEX"]
    group = grow_to(ctx.world, 2)
    if me == "0" and not ctx.joined:
        read_pid("joined")
        (HERE / "launcher").write_text(os.environ["PLAIT_MEMBERS_FILE"].split("/")[2])
        write_pid("first")
        hang()
    if me == "1":
        write_pid("joined")
        wait_until_reaped("first")
        group = grow_to(group.shrink(), 2)
    group.barrier()
    print("host", me, "is rank", group.rank)
    """)
    Path(program).rename(tmp_path / "train.py")
    stand_ins = {
        "plait": f'exec {sys.executable} -m plait "$@"',
        "sinfo": "echo 127.0.0.1; echo localhost",
        "srun": 'shift; SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 exec "$@"',
        "sleep": "touch slept",
    }
    (tmp_path / "bin").mkdir()
    for name, body in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / ".plait-secret").write_text(secret := os.urandom(16).hex())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        lines = recipe(scheduler, probe.getsockname()[1])
    env = clean_environment() | {"HOME": str(tmp_path), "PLAIT_IFNAME": "lo", "PLAIT_TIMEOUT": "60"}
    env["PATH"] = f"{tmp_path}/bin:{env['PATH']}"
    if scheduler == "kubernetes":
        env["PLAIT_SECRET"] = secret

    def start(index):
        place = dict.fromkeys(("SLURM_ARRAY_TASK_ID", "JOB_COMPLETION_INDEX"), str(index))
        words = ["bash" if scheduler == "slurm" else "sh", "-c", lines]
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        hosts.append(subprocess.Popen(words, cwd=tmp_path, env=env | place, **options))
        return hosts[-1]

    hosts = []
    try:
        joiner, listener = start(1), start(0)
        eventually((tmp_path / "first").exists, "the job to grow")
        launcher = int((tmp_path / "launcher").read_text())
        assert (launcher == listener.pid) == (scheduler == "kubernetes")
        os.kill(launcher, signal.SIGTERM)
        listener.communicate(timeout=60)
        assert listener.returncode == 143
        assert (tmp_path / "slept").exists() == (scheduler == "slurm")
        requeued = start(0)
        assert requeued.communicate(timeout=60)[0] == "[0] host 0 is rank 1\n"
        assert joiner.communicate(timeout=60)[0] == "[0] host 1 is rank 0\n"
        assert (requeued.returncode, joiner.returncode) == (0, 0)
    finally:
        for host in hosts:
            with host:
                if host.poll() is None:
                    os.killpg(host.pid, signal.SIGKILL)
