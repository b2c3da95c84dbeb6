"""Controller.replace(): new processes take the ranks of dead workers."""

import contextlib
import itertools
import os
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import plait
from hosts.cluster import virtual_hosts
from joining.jobs import grow_to, open_job
from plait.status._query import query_jobs
from process_info import heap_bytes
from ranks import (
    NO_LAUNCHER,
    Job,
    Latch,
    assert_released,
    assert_usable,
    die,
    eventually,
    held_resources,
    run_command,
)

WORKER = """
import os, signal, sys
if os.path.exists("broken"):
    sys.exit(3)
import plait
context = plait.init()
worker = plait.Worker()
group = worker.group
log = []

@worker.define
def total(x):
    group.all_reduce(x)
    return x

worker.define(lambda: [context.world.rank, group.rank, int(os.environ["RANK"])], name="ranks")
worker.define(lambda: os.kill(os.getpid(), signal.SIGKILL), name="die")
worker.define(lambda: 1 / 0, name="fail")
worker.define(log.append, name="note")
worker.define(lambda: log, name="log")
worker.define(os.getpid)
worker.serve()
"""


def work(*bodies, after=None, then=lambda context: (context.world.rank, context.joined)):
    """Serves, once the latch `after` has opened. Returns what `then` does afterwards."""
    if after:
        after.wait()
    with plait.init() as context:
        worker = plait.Worker()
        group, log = worker.group, []

        def total(x):
            group.all_reduce(x)
            return x

        def total_unless(rank):
            if context.world.rank == rank:
                eventually(lambda: len(waiting_ranks()) == group.size - 1, "the others to wait")
                die()
            group.barrier()

        def waiting_ranks():
            ranks = [rank for job in query_jobs(os.getpid()) for rank in job.ranks]
            return [r for r in ranks if any(wait["group"] == "workers" for wait in r.waits)]

        for body in (total, total_unless, die, os.getpid, *bodies):
            worker.define(body)
        worker.define(log.append, name="note")
        worker.define(lambda: log, name="log")
        worker.define(lambda: held_resources() | {"heap": heap_bytes()}, name="resources")
        worker.serve()
        return then(context)


def kill(controller, *ranks):
    controller.submit("die", ranks=ranks)
    eventually(lambda: set(ranks) <= set(controller.dead_workers), "the workers to die")


def assert_whole(controller):
    count = len(controller.workers)
    assert controller.dead_workers == []
    assert [x.tolist() for x in controller.submit("total", np.ones(1)).result()] == [
        [count]
    ] * count
    controller.cluster_sync()


def await_applicants(count):
    eventually(lambda: plait.init().world.waiting == count, f"{count} processes to apply")


def tcp_sockets(pids):
    listed = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    known = {f"socket:[{line.split()[9]}]" for line in listed.splitlines()}
    found = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            found.add(str(link.readlink()))
    return found & known


def test_a_launched_controller_starts_replacements(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)

    def main():
        os.chdir(tmp_path)
        with plait.Controller.launch(["worker.py"], workers=3) as controller:
            os.chdir("/")
            first_pids = controller.submit("getpid")
            controller.submit("note", "before")
            controller.submit("fail", ranks=2)
            kill(controller, 1, 3)
            refused = controller.submit("note", "refused")
            controller.submit("note", "between", ranks=2)

            (tmp_path / "broken").touch()
            with pytest.raises(plait.PeerError, match=r"before it joined, 3 times.* status 3"):
                controller.replace()
            (tmp_path / "broken").unlink()
            assert controller.replace() == [1, 3]

            controller.submit("note", "after")
            logs = controller.submit("log").result()
            assert logs == [["after"], ["before", "between", "after"], ["after"]]
            assert controller.submit("ranks").result() == [[1, 0, 1], [2, 1, 2], [3, 2, 3]]
            with pytest.raises(plait.InstructionError, match=r"on rank 2 .*ZeroDivisionError"):
                controller.cluster_sync()
            assert_whole(controller)
            with pytest.raises(plait.PeerError, match="sent to no worker"):
                refused.result()
            pids = controller.submit("getpid").result()
            assert np.equal(pids, first_pids.result()).tolist() == [False, True, False]

            (job,) = query_jobs(os.getpid())
            assert [(r.rank, r.pid) for r in job.ranks] == list(enumerate([os.getpid(), *pids]))
            assert job.ranks[0].role == "controller"
            with pytest.raises(plait.InstructionError, match=rf"on rank 3 \(.*pid {pids[2]}\)"):
                controller.submit("fail", ranks=3).result()

            kill(controller, 3)
            assert controller.replace() == [3]
            assert_whole(controller)
            assert not tcp_sockets([os.getpid(), *controller.submit("getpid").result()])

            kill(controller, 2)
            with pytest.raises(plait.TimeoutError):
                controller.replace(timeout=0)  # Leaves a process behind, for close() to end.
            controller.close()
        with pytest.raises(plait.CancelledError, match="closed"):
            controller.replace()
        with pytest.raises(ChildProcessError):
            os.wait()

    with Job(1) as job:
        job.fork(0, main, **NO_LAUNCHER).result()


def test_restarted_workers_get_their_own_ranks_and_others_are_left_waiting():
    turns = [Latch() for _ in range(4)]

    def control():
        with plait.init(), plait.Controller() as controller:
            kill(controller, 1, 3)
            for count, turn in enumerate(turns[:2], 1):
                turn.arrive()
                await_applicants(count)
            with pytest.raises(plait.TimeoutError, match="1 of 2 new processes wait") as raised:
                controller.replace(timeout=0.05)
            assert raised.value.ranks == [1, 3]
            controller.submit("note", "still served", ranks=2).result()
            for count, turn in enumerate(turns[2:], 3):
                turn.arrive()
                await_applicants(count)
            assert controller.replace() == [1, 3]
            assert_whole(controller)
            await_applicants(2)
            assert controller.replace() == []
            kill(controller, 2)
            assert controller.replace() == [2]
            assert_whole(controller)

    with open_job(4) as job:
        controller = job.fork(0, control)
        for rank in (1, 2, 3):
            job.fork(rank, work)
        job.fork(0, partial(work, after=turns[0]))
        spare = job.fork(0, partial(work, after=turns[1]), PLAIT_JOIN_ONLY=1)
        third, first = (job.fork(r, partial(work, after=turns[i])) for r, i in ((3, 2), (1, 3)))
        controller.result()
        assert [p.result() for p in (first, spare, third)] == [(1, True), (2, True), (3, True)]


def test_workers_in_a_collective_with_the_dead_one_go_on_and_the_world_outlives_the_controller():
    started, closed = Latch(), Latch()

    def afterwards(context):
        assert_usable(context.world)
        closed.arrive()
        return grow_to(context.world, 5).rank

    def control():
        with plait.init() as context:
            with plait.Controller() as controller:
                started.arrive()
                stuck = controller.submit("total_unless", 2)
                with pytest.raises(plait.PeerError, match=r"rank 2 .* died"):
                    stuck.result()
                assert stuck.sent()
                assert controller.replace() == [2]
                assert_whole(controller)
            return afterwards(context)

    serve = partial(work, then=afterwards)

    def newcomer():
        closed.wait()
        return grow_to(plait.init().world, 5).rank

    with open_job(4) as job:
        for rank, main in enumerate([control, serve, serve, serve]):
            job.fork(rank, main)
        job.fork(2, partial(serve, after=started))
        job.fork(None, newcomer, PLAIT_JOIN_ONLY=1)
        assert job.results(killed=[2]) == [0, 1, None, 3, 2, 4]


def test_replacing_again_and_again_keeps_the_order_and_holds_nothing():
    rounds, warm = 12, 3
    turns = [Latch() for _ in range(rounds)]

    def submit_until(controller, done):
        for item in itertools.count():
            controller.submit("note", item, ranks=1).result()
            if done():
                return item + 1

    def control():
        with plait.init(), plait.Controller() as controller, ThreadPoolExecutor(1) as pool:
            futures, stop = [], []
            submitting = pool.submit(submit_until, controller, lambda: stop)
            for index, turn in enumerate(turns):
                futures.append(controller.submit("getpid"))
                kill(controller, 2)
                turn.arrive()
                assert controller.replace() == [2]
                assert_whole(controller)
                if index == warm - 1:
                    stop.append(True)
                    items = list(range(submitting.result()))
                    assert controller.submit("log", ranks=1).result() == items
                    own, heap = held_resources(), heap_bytes()
                    theirs = controller.submit("resources", ranks=1).result()
            assert_released(own)
            assert heap_bytes() < heap + (128 << 10)
            theirs["heap"] += 128 << 10
            eventually(
                lambda: all(
                    count <= theirs[kind]
                    for kind, count in controller.submit("resources", ranks=1).result().items()
                ),
                "the survivor to release its old worlds",
            )
            survivors, replaced = zip(*(future.result() for future in futures), strict=True)
            assert (len(set(survivors)), len(set(replaced))) == (1, rounds)

    with open_job(3) as job:
        for rank, main in enumerate([control, work, work]):
            job.fork(rank, main)
        for turn in turns:
            job.fork(2, partial(work, after=turn))
        job.wait()


def test_a_frozen_survivor_is_named_and_the_others_go_on():
    died, frozen, gave_up = Latch(), Latch(), Latch()

    def control():
        with plait.init(), plait.Controller() as controller:
            kill(controller, 3)
            died.arrive()
            frozen.wait()
            await_applicants(1)
            with pytest.raises(plait.TimeoutError, match=r"replace: .* rank 2") as raised:
                controller.replace(timeout=1)
            assert 2 in raised.value.ranks
            controller.submit("note", 0, ranks=1).result()
            gave_up.arrive()
            assert controller.replace() == [3]
            assert_whole(controller)

    with open_job(4) as job:
        processes = [job.fork(rank, main) for rank, main in enumerate([control, work, work, work])]
        job.fork(3, partial(work, after=died))
        died.wait()
        processes[2].stop()
        frozen.arrive()
        gave_up.wait()
        processes[2].send(signal.SIGCONT)
        job.wait(killed=[3])


@pytest.mark.parametrize("fault", ["newcomer", "survivor", "interrupt", "controller"])
def test_a_fault_while_the_new_world_forms(fault):
    died, applied, frozen, struck, interrupted = (Latch() for _ in range(5))

    def control():
        with plait.init(), plait.Controller() as controller:
            controller.submit("note", "kept")
            kill(controller, 3)
            died.arrive()
            await_applicants(1)
            applied.arrive()
            frozen.wait()
            if fault == "interrupt":
                with pytest.raises(KeyboardInterrupt):
                    controller.replace()
                assert controller.dead_workers == [3]
                assert controller.submit("log", ranks=[1, 2]).result() == [["kept"]] * 2
                interrupted.arrive()
            assert controller.replace() == ([2, 3] if fault == "survivor" else [3])
            assert controller.submit("log", ranks=1).result() == ["kept"]
            assert_whole(controller)

    def survive():
        try:
            return work()
        except plait.PeerError as error:
            return str(error)

    with open_job(4) as job:
        controller, first, second, _ = map(job.fork, range(4), [control, *[survive] * 3])
        newcomer = job.fork(3, partial(work, after=died))
        job.fork(2, partial(work, after=struck), PLAIT_JOIN_ONLY=1)
        applied.wait()
        newcomer.stop()
        frozen.arrive()
        eventually(lambda: len(query_jobs(second.pid)) == 2, "the new world to begin forming")
        if fault == "interrupt":
            controller.send(signal.SIGINT)
            interrupted.wait()
        else:
            {"newcomer": newcomer, "survivor": second, "controller": controller}[fault].kill()
        if fault == "controller":
            assert "the controller, rank 0" in first.result()
            return
        if fault != "interrupt":
            struck.arrive()
        newcomer.send(signal.SIGCONT)
        controller.result()
        assert first.result() == (1, False)


def test_the_job_starts_anew_once_its_controller_has_been_restarted():
    died, release = Latch(), Latch()

    def control(dies):
        with plait.init() as context, plait.Controller() as controller:
            assert_whole(controller)
            if dies:
                controller.submit("linger", ranks=2)
                Latch().wait()
            return context.joined

    def linger():
        died.arrive()
        release.wait()

    def doomed():
        with pytest.raises(plait.PeerError, match="the controller"):
            work(linger)

    with open_job(3) as job:
        old = list(map(job.fork, range(3), [partial(control, True), doomed, doomed]))
        died.wait()
        old[0].kill()
        new = [job.fork(0, partial(control, False))]
        old[1].result()
        new.append(job.fork(1, work))
        release.arrive()
        old[2].result()
        new.append(job.fork(2, work))
        assert [process.result() for process in new] == [False, (1, False), (2, False)]


@pytest.mark.parametrize("error", [KeyError("batch"), SystemExit(0)], ids=repr)
def test_workers_do_not_end_cleanly_after_their_controller_has_failed(error):
    def control():
        with plait.init(), pytest.raises(type(error)), plait.Controller():
            raise error

    def serve():
        if isinstance(error, SystemExit):
            return work()
        with pytest.raises(
            plait.PeerError, match=r"controller, rank 0 .* failed: KeyError: 'batch'"
        ):
            work()

    with open_job(2) as job:
        job.fork(0, control)
        job.fork(1, serve)
        job.wait()


RESTARTED = """
import os, time, plait
context = plait.init()
if context.world.rank == 0:
    with plait.Controller() as controller:
        try:
            controller.submit("_exit", 1, ranks=2).result()
        except plait.PeerError:
            print("replaced", controller.replace())
else:
    worker = plait.Worker()
    worker.define(os._exit)
    worker.serve()
    if context.joined:
        time.sleep(0.5)  # The launcher must wait for it, as for any member of the finished job.
        print("saved by", context.world.rank)
"""


def test_plait_run_restarts_a_worker_and_waits_for_it_at_the_end(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(RESTARTED)
    _, output = run_command(sys.executable, "-m", "plait", "run", "--restart", "-n", 3, script)
    assert "replaced [2]" in output
    assert "saved by 2" in output


def test_a_replacement_comes_from_another_host():
    turns = [Latch(), Latch()]

    def control():
        with plait.init(), plait.Controller() as controller:
            for rank, turn in zip((1, 2), turns, strict=True):
                kill(controller, rank)
                turn.arrive()
                assert controller.replace() == [rank]
                assert_whole(controller)

    variables = {"PLAIT_JOIN": "host0:29400", "PLAIT_SECRET": uuid.uuid4().hex}
    with virtual_hosts(3) as hosts, Job(3, LOCAL_WORLD_SIZE=3, **variables) as job:
        for rank, main in enumerate([control, work, work]):
            job.fork(rank, main, host=hosts[0])
        for host, turn in zip(hosts[1:], turns, strict=True):
            job.fork(0, partial(work, after=turn), host=host, PLAIT_JOIN_ONLY=1)
        assert job.results(killed=[1, 2])[3:] == [(1, True), (2, True)]
