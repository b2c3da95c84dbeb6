"""`plait run --restart`, `--listen` and `--join`, with programs that do not use the library."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from commands.test_run_signals import state
from plait.cli import main
from plait.launch import run_ranks
from plait.launch._job import run_job
from plait.launch._plan import Job, RestartPolicy
from ranks import eventually

COUNT = """
    COUNT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def restarting(command, ranks, keep_going=False, **policy):
    policy = RestartPolicy(**{"first_delay_s": 0} | policy)
    return Job(command, ranks, restart=policy, keep_going=keep_going, failure_grace_s=0)


def test_a_replacement_has_the_same_environment_cores_and_prefix(script, capfd):
    program = script(f"""{COUNT}
    import json
    if RANK == 0:
        wait_until_reaped("last")
        sys.exit()
    print(json.dumps([dict(os.environ), sys.argv, sorted(os.sched_getaffinity(0))]))
    print("unfinished", end="")
    if COUNT == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if COUNT == 1:
        sys.exit(3)
    write_pid("last")
    """)
    assert run_ranks([program, "a b"], 2, restart=True, max_restarts=2) == 0
    out, err = capfd.readouterr()
    assert out.splitlines()[1::2] == ["[1] unfinished"] * 3
    runs = [json.loads(line.removeprefix("[1] ")) for line in out.splitlines()[::2]]
    assert [env.pop("TORCHELASTIC_RESTART_COUNT") for env, *_ in runs] == ["0", "1", "2"]
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0]["TORCHELASTIC_MAX_RESTARTS"] == "2"
    assert re.fullmatch(r"[\w-]{20,}", runs[0][0]["PLAIT_JOIN"])
    assert re.sub(r" \(pid \d+\)", "", err).splitlines() == [
        "plait: rank 1 was killed by SIGKILL; restarting it in 0.1 s",
        "plait: rank 1 exited with code 3; restarting it in 0.2 s",
    ]


def test_only_the_dead_ranks_leftovers_end_and_before_its_replacement_starts(script):
    program = script(f"""{COUNT}
    if COUNT == 0:
        deaf = lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["/bin/sleep", "60"], env={{}}, preexec_fn=deaf)
        daemon = subprocess.check_output(
            "sleep 60 >&- & echo $!", shell=True, start_new_session=True
        )
        (HERE / f"of{{RANK}}").write_text(f"{{child.pid}} {{int(daemon)}}")
        write_pid(f"ready{{RANK}}")
        read_pid("ready0")
        sys.exit(1) if RANK == 1 else read_pid("seen")
    else:
        stat = lambda pid: subprocess.getoutput(f"cat /proc/{{pid}}/stat 2>&-")
        states = [stat(pid) for rank in "01" for pid in (HERE / f"of{{rank}}").read_text().split()]
        (HERE / "alive").write_text(str([bool(each) and ") Z " not in each for each in states]))
        write_pid("seen")
    """)
    assert run_job(restarting([program], 2)) == 0
    assert Path(program).with_name("alive").read_text() == "[True, True, False, False]"


def test_a_script_that_always_fails_backs_off_and_is_given_up(script, capfd):
    program = script(f"""{COUNT}
    if RANK == 0:
        hang()
    print(time.monotonic())
    sys.exit(7 + COUNT)
    """)
    assert run_job(restarting([program], 2, limit=3, first_delay_s=0.1, max_delay_s=0.3)) == 7
    out, err = capfd.readouterr()
    starts = [float(line.split()[1]) for line in out.splitlines()]
    assert len(starts) == 4
    assert starts[3] - starts[2] >= 0.3
    assert re.findall(r"restarting it in (\S+) s", err) == ["0.1", "0.2", "0.3"]
    assert re.fullmatch(
        r"plait: gave up on rank 1, which failed early 4 times in a row \(--max-restarts is 3\); "
        r"first failure: rank 1 \(pid \d+\) exited with code 7",
        err.splitlines()[-1],
    )


def test_the_limit_blames_no_rank_that_only_lost_its_peer(script, capfd):
    program = script(f"""{COUNT}
    if RANK == 0:
        write_pid(f"victim{{COUNT}}")
        sys.exit("plait.PeerError: plait: rank 1 left" if COUNT == 0 else hang())
    wait_until_reaped("victim0")
    read_pid("victim1")
    sys.exit(3)
    """)
    assert run_job(restarting([program], 2, limit=1)) == 3
    assert "first failure: rank 1 " in capfd.readouterr().err


@pytest.mark.parametrize(
    ("ending", "join_only", "status"),
    [("kill -9 $$", "0", 0), ("exit 143", "1", 0), ("exit 1", "0", 0), ("exit 1", "1", 1)],
)
def test_failures_after_long_runs_do_not_count(capfd, ending, join_only, status):
    """But a newcomer that fails by itself and has never been in a job has not run at all."""
    count, most = "$TORCHELASTIC_RESTART_COUNT", "$TORCHELASTIC_MAX_RESTARTS"
    command = ["sh", "-c", f"echo {count}/{most}; [ {count} = 3 ] || {ending}"]
    long_run = {"long_run_s" if ending == "exit 1" else "long_killed_run_s": 0}
    policy = RestartPolicy(limit=1, **long_run)
    assert run_job(Job(command, 1, env={"PLAIT_JOIN_ONLY": join_only}, restart=policy)) == status
    out, err = capfd.readouterr()
    assert out.split()[1::2] == (["0/1", "1/1"] if status else ["0/1", "1/2", "2/3", "3/4"])
    assert err.count("restarting it\n") == (0 if status else 3)


def test_keep_going_gives_up_on_one_rank_only(start_plait):
    words = ["--restart", "--max-restarts", 1, "--keep-going", "sh", "-c", "read line"]
    launcher = start_plait("run", "-n", 2, *words)
    assert b"restarting it" in launcher.stderr.readline()
    assert launcher.stderr.readline().endswith(b"is 1); the others keep going\n")
    assert launcher.communicate(b"done\n", timeout=60) == (b"", b"")
    assert launcher.returncode == 0


@pytest.mark.parametrize("prefix", [True, False])
def test_a_command_that_has_vanished_counts_as_a_failure(tmp_path, capfd, prefix):
    program = tmp_path / "once"
    program.write_text('#!/bin/sh\nrm "$0"; exit 4')
    program.chmod(0o755)
    assert run_ranks([program], 1, prefix=prefix, restart=True, max_restarts=2) == 4
    assert capfd.readouterr().err.count(f"cannot run '{program}': No such file") == 2


def test_a_finished_job_restarts_nothing_and_waits_for_all_but_the_frozen(script, capfd):
    program = script("""
        write_pid(f"rank{RANK}")
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif RANK == 2:
            wait_until_reaped("rank3")
            sys.exit(5)
        elif RANK == 0:
            wait_until_reaped("rank1")
            wait_until_reaped("rank2")
            print("saved")
    """)
    assert run_job(restarting([program], 4, frozen_s=0)) == 0
    out, err = capfd.readouterr()
    assert out == "[0] saved\n"
    assert "ending rank 1, which has been stopped" in err
    assert "exited with code 5 after the job had finished" in err
    assert "restarting" not in err


def test_a_finished_job_does_not_wait_for_a_delayed_restart(script, capfd):
    program = script("""
        write_pid(f"rank{RANK}")
        sys.exit(wait_until_reaped("rank1") if RANK == 0 else 1)
    """)
    assert run_job(restarting([program], 2, first_delay_s=1000, max_delay_s=1000)) == 0
    assert "restarting it in 1000 s" in capfd.readouterr().err


@pytest.mark.parametrize("command", ["echo; exec sleep 60", "echo; exit 1"])
def test_a_signal_ends_the_job_without_a_restart(start_plait, command):
    launcher = start_plait("run", "-n", 1, "--restart", "--max-restarts", 99, "sh", "-c", command)
    launcher.stdout.readline()
    launcher.terminate()
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 143
    assert b"SIGTERM" not in errors
    assert b"gave up" not in errors


@pytest.mark.parametrize("victim", ["launcher", "reaper"])
def test_a_reaper_without_ranks_and_its_launcher_end_together(start_plait, victim):
    words = ["--restart", "--max-restarts", 99, "sh", "-c", "echo $PPID; exit 1"]
    launcher = start_plait("run", "-n", 1, *words)
    reaper = int(launcher.stdout.readline().split()[1])
    assert b"restarting it" in launcher.stderr.readline()
    os.kill(reaper if victim == "reaper" else launcher.pid, signal.SIGKILL)
    errors = launcher.communicate(timeout=60)[1]
    assert (b"their parent process died" in errors) == (victim == "reaper")
    eventually(lambda: state(reaper) in (None, "Z"), "the reaper to end")


def test_many_restarts_take_no_descriptors_or_memory(tmp_path, capfd):
    last = 1000 if os.environ.get("PLAIT_LONG_TESTS") else 100
    # The rank measures the launcher, which is this process, and the reaper.
    body = f"""
        case $TORCHELASTIC_RESTART_COUNT in 20|{last})
          for pid in {os.getpid()} $PPID; do
            echo $(ls /proc/$pid/fd | wc -l) $(grep RssAnon /proc/$pid/status)
          done >> {tmp_path}/sizes
        esac
        [ $TORCHELASTIC_RESTART_COUNT = {last} ]
    """
    assert run_job(restarting(["sh", "-c", body], 1, limit=last)) == 0
    sizes = [re.findall(r"\d+", line) for line in (tmp_path / "sizes").read_text().splitlines()]
    for (fds, kib), (later_fds, later_kib) in zip(sizes[:2], sizes[2:], strict=True):
        assert int(later_fds) <= int(fds) + 10  # Some are open for a moment around a start.
        assert int(later_kib) <= int(kib) + 512
    assert capfd.readouterr().err.count("restarting it") == last


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        (["-n", 1], {}, "/"),
        (["-n", 1, "--listen", "a.b-c"], {"PLAIT_JOIN_ONLY": "1"}, "a.b-c/0"),
        (["-n", 1, "--restart", "--join", "a,[::1]:7"], {"PLAIT_SECRET": "s"}, "a,[::1]:7/1"),
        (["-n", 1, "--restart"], {"PLAIT_JOIN": "mine"}, "mine/"),
        (["--join", "x"], {"RANK": "0", "WORLD_SIZE": "1"}, "x/1"),
        # Here a helper process finds the rank's place first. It must not wait for job x.
        ([], {"PMI_RANK": "0", "PMI_SIZE": "1", "PLAIT_JOIN": "x", "PLAIT_JOIN_ONLY": "1"}, "x/1"),
    ],
)
def test_the_options_become_settings(plait_command, words, variables, expected):
    command = ["--no-prefix", "sh", "-c", "echo $PLAIT_JOIN/$PLAIT_JOIN_ONLY"]
    env = os.environ | variables | {"PLAIT_TIMEOUT": "20"}
    result = plait_command("run", *words, *command, env=env, stdin=subprocess.DEVNULL)
    assert result.stdout.decode() == f"{expected}\n", result.stderr


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        ("--restart", {"PMI_SIZE": "2"}, "--restart needs -n"),
        ("-n 2 --max-restarts 3", {}, "--max-restarts needs --restart"),
        ("-n 2 --restart --max-restarts 0", {}, "'0'"),
        ("-n 2 --listen a --join a", {}, "--listen or --join, not both"),
        ("-n 2 --listen localhost:29400", {}, "--listen names a TCP port, so PLAIT_SECRET"),
        ("-n 2 --restart", {"PLAIT_JOIN": "localhost:1"}, "PLAIT_JOIN names a TCP port"),
        ("-n 2 --restart", {"PLAIT_JOIN_ONLY": "1"}, "no PLAIT_JOIN"),
        ("-n 2 --join a,b", {}, "--join must be a name"),
        ("-n 2 --join a:1,b:1", {"PLAIT_SECRET": "s"}, "'a:1,b:1'"),
        ("-n 2 --join a:65536", {"PLAIT_SECRET": "s"}, "'a:65536'"),
        ("-n 2 --listen=", {}, "got ''"),
    ],
)
def test_senseless_options_are_named(words, variables, cause, monkeypatch, capsys):
    monkeypatch.delenv("PLAIT_SECRET", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["run", *words.split(), "true"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_restarts": 1}, "needs restart"),
        ({"restart": True, "max_restarts": 0}, "from 1 up"),
        ({"listen": "a", "join": "a"}, "not both"),
        ({"join": "localhost:1", "env": {"PLAIT_SECRET": ""}}, "PLAIT_SECRET"),
    ],
)
def test_senseless_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        run_ranks(["true"], 1, **options)
