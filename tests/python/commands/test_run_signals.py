"""`plait run` forwards signals to the ranks, and no process outlives its job."""

import os
import select
import signal

import pytest

from plait.launch import run_ranks
from ranks import eventually, process_state


def state(pid):
    try:
        return process_state(pid)
    except OSError:
        return None


def wait_for_states(pids, *wanted):
    eventually(lambda: set(map(state, pids)) <= set(wanted), f"{pids} to be in a state of {wanted}")


def read_lines(launcher, count):
    return [launcher.stdout.readline().decode().split()[1:] for _ in range(count)]


@pytest.fixture
def start_listeners(start_plait, script):
    """Two ranks that print the signals they get, and exit on any but SIGINT and SIGUSR1."""
    program = script("""
        numbers = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print(os.getpid())
        while (got := signal.sigwait(numbers)) in (signal.SIGINT, signal.SIGUSR1):
            print(got.name)
        print(got.name)
    """)

    def start(**options):
        launcher = start_plait("run", "-n", 2, program, **options)
        return launcher, [int(pid) for [pid] in read_lines(launcher, 2)]

    return start


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_signals_are_forwarded_once(start_listeners, ending):
    launcher, _ = start_listeners()
    for number in (signal.SIGUSR1, ending):
        os.killpg(launcher.pid, number)
        assert read_lines(launcher, 2) == [[number.name]] * 2
    assert launcher.communicate(timeout=60) == (b"", b"")
    assert launcher.returncode == 128 + ending


def test_nohup_is_respected(start_listeners):
    launcher, _ = start_listeners(ignoring=[signal.SIGHUP])
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGTERM)
    assert read_lines(launcher, 2) == [["SIGTERM"]] * 2


def test_a_second_ctrl_c_kills(start_listeners):
    launcher, pids = start_listeners()
    launcher.send_signal(signal.SIGINT)
    assert read_lines(launcher, 2) == [["SIGINT"]] * 2
    launcher.send_signal(signal.SIGINT)
    assert launcher.communicate(timeout=20) == (b"", b"")
    assert launcher.returncode == 130
    assert not any(map(state, pids))


def test_ctrl_z_stops_the_ranks_until_the_launcher_continues(start_listeners):
    launcher, pids = start_listeners()
    launcher.send_signal(signal.SIGTSTP)
    wait_for_states([launcher.pid, *pids], "T")
    launcher.send_signal(signal.SIGCONT)
    wait_for_states(pids, "S", "R")


def test_a_signal_gets_through_while_nobody_reads_the_output(start_plait):
    reader, writer = os.pipe()
    launcher = start_plait("run", "-n", 1, "sh", "-c", "echo $$; exec yes", stdout=writer)
    pid = int(os.read(reader, 100).split()[1])
    eventually(lambda: not select.select([], [writer], [], 0)[1], "the pipe to fill")
    launcher.terminate()
    wait_for_states([pid], None)
    os.close(reader)
    os.close(writer)


START_DESCENDANTS = """
    child = subprocess.Popen(["sleep", "60"])
    daemon = subprocess.check_output("sleep 60 >&- & echo $!", shell=True, start_new_session=True)
    print(os.getppid(), os.getpid(), child.pid, int(daemon))
"""


def test_descendants_end_with_a_successful_job(script, capfd):
    assert run_ranks([script(START_DESCENDANTS)], 2) == 0
    pids = [word for word in capfd.readouterr().out.split() if word.isdigit()]
    assert len(pids) == 8
    assert not any(map(state, pids))


def test_nothing_survives_a_killed_launcher(start_plait, script):
    launcher = start_plait("run", "-n", 2, script(START_DESCENDANTS + "    hang()"))
    first, second = read_lines(launcher, 2)
    for pid in first[1:]:
        os.kill(int(pid), signal.SIGSTOP)
    os.killpg(launcher.pid, signal.SIGKILL)
    wait_for_states(first + second, None, "Z")


def test_the_launcher_cleans_up_after_a_killed_reaper(start_plait, script):
    program = script("""
        print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
        hang()
    """)
    launcher = start_plait("run", "-n", 2, program)
    first, second = read_lines(launcher, 2)
    os.kill(int(first[0]), signal.SIGKILL)
    assert b"their parent process died" in launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1
    assert {state(pid) for pid in first + second} <= {None, "Z"}
