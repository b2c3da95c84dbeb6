"""`plait run`: the ranks' variables, cores and input, their output, and reports of failures."""

import json
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plait.launch import run_ranks
from plait.launch._cores import read_nodes
from plait.launch._job import run_job
from plait.launch._plan import Job

DESCRIBE = """
    import json
    cpus = sorted(os.sched_getaffinity(0))
    print(json.dumps({**os.environ, "cpus": cpus, "argv": sys.argv[1:], "python": sys.executable}))
"""


def descriptions(output):
    return [json.loads(line.partition(b"] ")[2]) for line in sorted(output.splitlines())]


def test_ranks_get_torchruns_variables_and_a_fresh_job(script, capfdbinary):
    tokens = set()
    for _ in range(2):
        env = {"EXTRA": "1", "RANK": "9", "PLAIT_JOB": "old", "OMP_NUM_THREADS": "7"}
        assert run_ranks([script(DESCRIBE)], 3, env=env) == 0
        ranks = descriptions(capfdbinary.readouterr().out)
        assert [(r["RANK"], r["LOCAL_RANK"]) for r in ranks] == [(n, n) for n in "012"]
        for rank in ranks:
            assert rank["WORLD_SIZE"] == rank["LOCAL_WORLD_SIZE"] == "3"
            assert (rank["GROUP_RANK"], rank["MASTER_ADDR"]) == ("0", "127.0.0.1")
            assert (rank["EXTRA"], rank["OMP_NUM_THREADS"]) == ("1", "7")
            assert (rank["PATH"], rank["python"]) == (os.environ["PATH"], sys.executable)
        [(token, port)] = {(r["PLAIT_JOB"], r["MASTER_PORT"]) for r in ranks}
        assert 0 < int(port) < 65536
        tokens.add(token)
    assert len(tokens - {"old"}) == 2


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_after_the_command_are_its_own(plait_command, script, separator):
    words = ["-n", "5", "--help", "--", "a b", "", os.fsdecode(b"\xff")]
    result = plait_command("run", "-n", 1, *separator, script(DESCRIBE), *words)
    assert descriptions(result.stdout)[0]["argv"] == words


def test_binding(plait_command, script, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = [core for node in read_nodes(os.sched_getaffinity(0)) for core in node]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    allowed = sorted(cores[0] | cores[1])

    def cpus(*options):
        result = plait_command(
            "run", *options, script(DESCRIBE), preexec_fn=lambda: os.sched_setaffinity(0, allowed)
        )
        assert {rank["OMP_NUM_THREADS"] for rank in descriptions(result.stdout)} == {"1"}
        return [rank["cpus"] for rank in descriptions(result.stdout)]

    assert cpus("-n", 2) == [sorted(cores[0]), sorted(cores[1])]
    assert cpus("-n", 2, "--no-bind") == [allowed] * 2
    assert cpus("-n", 3) == [allowed] * 3


def test_output_is_whole_lines_of_untouched_bytes(plait_command, script):
    program = script(r"""
        for number in range(300):
            sys.stdout.buffer.write(b"\xff\0%d " % number)
            sys.stdout.buffer.write(b"%d" % RANK * 37 * number + b"\n")
        os.write(2, b"no newline")
    """)
    result = plait_command("run", "-n", 3, program)
    for rank in range(3):
        prefix = b"[%d] " % rank
        expected = [prefix + b"\xff\0%d " % n + b"%d" % rank * 37 * n for n in range(300)]
        assert [x for x in result.stdout.splitlines() if x.startswith(prefix)] == expected
    assert sorted(result.stderr.splitlines(True)) == [b"[%d] no newline\n" % r for r in range(3)]


def test_a_huge_line_needs_little_memory(start_plait, script):
    program = script("""
        for _ in range(64):
            sys.stdout.buffer.write(b"x" * 2**20)
        print()
        input()
    """)
    launcher = start_plait("run", "-n", 1, program)
    left = len(b"[0] \n") + 64 * 2**20
    while left:
        data = launcher.stdout.read(2**16)
        assert data
        left -= len(data)
    peak_kib = Path(f"/proc/{launcher.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    assert int(peak_kib) < 48 * 1024
    assert launcher.communicate(b"\n", timeout=60) == (b"", b"")


def test_a_prompt_appears_and_rank_0_alone_reads_input(start_plait, script):
    program = script("""
        if RANK == 0:
            wait_until_reaped("done")
            print("hello", input("name? "))
        else:
            assert sys.stdin.read() == ""
            write_pid("done")
    """)
    launcher = start_plait("run", "-n", 2, program)
    assert launcher.stdout.read(100) == b"[0] name? "
    assert launcher.communicate(b"Ada\n", timeout=60) == (b"hello Ada\n", b"")


def test_no_prefix_and_a_call_from_a_thread_leave_nothing_open(capfd):
    before = set(Path("/proc/self/fd").iterdir()), signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run_ranks, ["printf", "a"], 2, prefix=False).result() == 0
    assert run_ranks(["true"], 2) == 0
    assert capfd.readouterr() == ("aa", "")
    assert (set(Path("/proc/self/fd").iterdir()), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.parametrize(("name", "status"), [("absent", 127), ("absent.py", 127), ("", 126)])
def test_a_command_that_cannot_start_gets_one_line(tmp_path, capfd, name, status):
    assert run_ranks([str(tmp_path / name)], 3) == status
    [line] = capfd.readouterr().err.splitlines()
    assert f"cannot run '{tmp_path / name}'" in line


def test_running_out_of_descriptors_gets_one_line(plait_command):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    result = plait_command("run", "-n", 20, "true", preexec_fn=limit)
    assert result.stderr == b"plait: cannot run 'true': Too many open files\n"


@pytest.mark.parametrize(("command", "ranks"), [("true", 1), ([], 1), (["true"], 0)])
def test_bad_arguments_are_named(command, ranks):
    with pytest.raises(ValueError, match="command" if ranks else "ranks"):
        run_ranks(command, ranks)


def test_a_closed_output_ends_the_job_quietly(start_plait):
    launcher = start_plait("run", "-n", 2, "yes")
    assert launcher.stdout.readline().endswith(b"] y\n")
    launcher.stdout.close()
    assert launcher.wait(60) == 128 + signal.SIGPIPE
    assert launcher.stderr.read() == b""


def test_a_full_disk_is_a_failure(start_plait):
    with Path("/dev/full").open("wb") as full:
        launcher = start_plait("run", "-n", 2, "echo", stdout=full)
    assert b"No space left" in launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("sys.exit(7)", 7, "exited with code 7"), ("os.kill(os.getpid(), 9)", 137, "by SIGKILL")],
)
def test_the_first_failure_is_reported_after_the_output_of_the_others(
    script, capfd, ending, status, words
):
    program = script(f"""
        if RANK == 2:
            write_pid("first")
            {ending}
        wait_until_reaped("first")
        sys.exit("me too")
    """)
    assert run_job(Job([program], 3, failure_grace_s=60)) == status
    *others, last = capfd.readouterr().err.splitlines()
    assert sorted(others) == ["[0] me too", "[1] me too"]
    assert last.startswith("plait: first failure: rank 2 ")
    assert last.endswith(f"{words}; also failed: ranks 0, 1")


def test_exits_keep_their_order_while_the_launcher_is_stopped(script, capfd):
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (OSError, AttributeError):
        pytest.skip("needs pidfds")
    program = script("""
        def wait_for_exit(name):
            import select
            select.select([os.pidfd_open(read_pid(name))], [], [], 60)

        write_pid(f"rank{RANK}")
        if RANK == 2:
            # The reaper sleeps again only once it watches this rank, the last that it started.
            until(lambda: ") S " in pathlib.Path(f"/proc/{os.getppid()}/stat").read_text())
            os.kill(os.getppid(), signal.SIGSTOP)
        else:
            wait_for_exit(f"rank{RANK + 1}")
        if RANK == 0:
            os.kill(os.getppid(), signal.SIGCONT)
        os._exit(10 + RANK)
    """)
    assert run_ranks([program], 3) == 12
    assert "first failure: rank 2 " in capfd.readouterr().err


@pytest.mark.parametrize(
    "complaint",
    [
        "plait.PeerError: plait: rank 1 left",
        "torch.distributed.DistBackendError: plait: rank 1 (host b, pid 912) died",
        "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1",
    ],
)
def test_a_rank_that_lost_its_peer_is_not_blamed_for_exiting_sooner(script, capfd, complaint):
    program = script(f"""
        if RANK == 0:
            write_pid("victim")
            sys.exit({complaint!r})
        wait_until_reaped("victim")
        sys.exit(3)
    """)
    assert run_job(Job([program], 2, failure_grace_s=60)) == 3
    assert "first failure: rank 1 " in capfd.readouterr().err


def test_survivors_are_terminated_and_then_killed(script, capfd):
    program = script("""
        if RANK == 0:
            read_pid("ready")
            sys.exit(4)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        write_pid("ready")
        hang()
    """)
    assert run_job(Job([program], 2, failure_grace_s=0, terminate_grace_s=0)) == 4
    [line] = capfd.readouterr().err.splitlines()
    assert line.endswith("code 4; stopped: rank 1")


def test_a_stopped_survivor_gets_to_handle_sigterm(script, capfd):
    program = script("""
        if RANK == 0:
            stat = pathlib.Path(f"/proc/{read_pid('ready')}/stat")
            until(lambda: ") T " in stat.read_text())
            sys.exit(4)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
        write_pid("ready")
        os.kill(os.getpid(), signal.SIGSTOP)
        hang()
    """)
    assert run_job(Job([program], 2, failure_grace_s=0, terminate_grace_s=60)) == 4
    assert "[1] saved" in capfd.readouterr().err


def test_keep_going_lets_survivors_finish(start_plait, script):
    program = script("""
        if RANK == 1:
            sys.exit(5)
        print(input())
    """)
    launcher = start_plait("run", "-n", 2, "--keep-going", program, stderr=subprocess.STDOUT)
    assert launcher.stdout.readline().endswith(b"exited with code 5; the others keep going\n")
    done, summary = launcher.communicate(b"done\n", timeout=60)[0].splitlines()
    assert done == b"[0] done"
    assert summary.endswith(b"finished: rank 0")
    assert launcher.returncode == 5


def test_keep_going_starts_no_grace_period(script, capfd):
    program = script("""
        if RANK == 1:
            write_pid("failed")
            sys.exit(5)
        wait_until_reaped("failed")
    """)
    assert run_job(Job([program], 2, keep_going=True, failure_grace_s=0)) == 5
    assert capfd.readouterr().err.endswith("finished: rank 0\n")
