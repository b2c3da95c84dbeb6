"""plait.Controller and plait.Worker: the order of instructions, their values and failures."""

import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import plait
from ranks import NO_LAUNCHER, Job, Latch, die, eventually


def serve(*bodies):
    with plait.init():
        worker = plait.Worker()
        log = []

        def total(x):
            worker.group.all_reduce(x)
            return x

        def total_unless(rank, x):
            if plait.init().world.rank == rank:
                raise KeyError("no such batch")
            return total(x)

        for body in (total, total_unless, *bodies):
            worker.define(body)
        worker.define(lambda *args, **kwargs: (args, kwargs), name="echo")
        worker.define(lambda item: log.append(item), name="note")
        worker.define(lambda: log, name="log")
        worker.define(lambda: plait.init().world.rank, name="rank")
        worker.serve()
        return "left"


def as_controller(workers, *bodies):
    """Runs the decorated function as the controller of workers that also know `bodies`."""

    def decorate(program):
        def main():
            with plait.init(), plait.Controller() as controller:
                program(controller)

        with Job(workers + 1) as job:
            job.fork(0, main)
            for rank in range(1, workers + 1):
                job.fork(rank, lambda: serve(*bodies))
            return job.results()[1:]

    return decorate


def test_every_rank_follows_the_controllers_order():
    @as_controller(3)
    def worker_results(controller):
        expected = {1: [], 2: [], 3: []}
        for item in range(3000):  # Beyond the high water mark.
            ranks = [None, [3, 1], 2][item % 3]
            controller.submit("note", item, ranks=ranks)
            for rank in np.atleast_1d(ranks or controller.workers):
                expected[rank].append(item)
        assert controller.submit("log").result() == list(expected.values())
        assert controller.submit("rank", ranks=[3, 1]).result() == [3, 1]
        assert controller.submit("rank", ranks=np.int64(2)).result() == 2
        assert [x.tolist() for x in controller.submit("total", np.ones(2)).result()] == [[3, 3]] * 3

    assert worker_results == ["left"] * 3


def test_values_come_back_as_they_went():
    @as_controller(1)
    def _(controller):
        plain = (None, True, -(10**5000), -0.0, math.inf, 1j, 'a"\0\ud800é', b"", b"\xff")
        nested = {"tuple": [(1, 2), {}], (3, "k"): {"dict": 4}}
        args, kwargs = controller.submit("echo", *plain, name=nested, ranks=1).result()
        assert (args, kwargs) == (plain, {"name": nested})
        assert list(map(type, args)) == list(map(type, plain))

        large = np.arange(1 << 20, dtype=np.float32)
        arrays = [large, large.reshape(4, -1).T[::-3], np.zeros((0, 3)), np.array(5), np.int8(-3)]
        future = controller.submit("echo", *arrays, ranks=1)
        expected = [array.copy() for array in arrays]
        large.fill(0)
        for actual, wanted in zip(future.result()[0], expected, strict=True):
            assert type(actual) is type(wanted)
            np.testing.assert_array_equal(actual, wanted, strict=True)


def test_errors_come_back_with_tracebacks():
    def divide(x):
        return 1 / x

    @as_controller(2, divide, object)
    def _(controller):
        with pytest.raises(plait.InstructionError) as raised:
            controller.submit("divide", 0, ranks=2).result()
        assert (raised.value.ranks, raised.value.instruction) == ([2], "divide")
        first, *rest = str(raised.value).splitlines()
        assert first.endswith('"divide" failed: ZeroDivisionError: division by zero')
        assert "    return 1 / x" in rest
        with pytest.raises(plait.InstructionError, match=r'no instruction is named "divde".*"div'):
            controller.submit("divde", 1).result()
        with pytest.raises(plait.InstructionError, match="cannot send a object"):
            controller.submit("object").result()
        assert controller.submit("divide", 2).result() == [0.5, 0.5]


def test_a_skipped_collective_does_not_pair_with_the_next():
    @as_controller(3)
    def _(controller):
        broken = controller.submit("total_unless", 2, np.full(2, 100.0))
        whole = controller.submit("total", np.ones(2))
        assert [x.tolist() for x in whole.result()] == [[3, 3]] * 3
        with pytest.raises(plait.InstructionError, match="no such batch") as raised:
            broken.result()
        assert raised.value.ranks == [1, 2, 3]


def test_cluster_sync_is_the_controllers_call_alone():
    gate = Latch()

    def start_work(fails):
        def work():
            gate.wait()
            assert not fails, "bad batch"

        plait.init().engine.submit(work)

    def sync():
        plait.init().cluster_sync()

    @as_controller(2, start_work, sync)
    def _(controller):
        context = plait.init()
        controller.submit("start_work", True, ranks=2).result()
        with pytest.raises(plait.TimeoutError) as late:
            context.cluster_sync(timeout=0.05)
        assert 2 in late.value.ranks
        gate.arrive()
        with pytest.raises(plait.InstructionError, match=r"on rank 2 .*bad batch"):
            context.cluster_sync()
        controller.submit("sync", ranks=1)
        with pytest.raises(plait.InstructionError, match="controller's call alone"):
            controller.cluster_sync()
        context.cluster_sync()


def test_a_wait_can_be_abandoned_and_submit_has_back_pressure():
    gate = Latch()

    @as_controller(2, gate.wait)
    def _(controller):
        future = controller.submit("wait", ranks=2)
        with pytest.raises(plait.TimeoutError, match='rank 2 has not finished instruction "wait"'):
            future.result(timeout=0.01)
        assert not future.done()
        for item in range(1023):
            controller.submit("note", item, ranks=2)
        world = plait.init().world
        world.timeout = 0.01
        with pytest.raises(plait.TimeoutError, match="submit: the controller waited"):
            controller.submit("note", 0)
        world.timeout = 60
        gate.arrive()
        assert future.result() is None
        assert list(map(len, controller.submit("log").result())) == [0, 1023]


def test_a_dead_worker_does_not_affect_the_others():
    @as_controller(2, die)
    def worker_results(controller):
        for name in ("die", "rank"):
            with pytest.raises(plait.PeerError, match=r"rank 2 .* died"):
                controller.submit(name, ranks=2).result()
        assert controller.submit("rank", ranks=1).result() == 1
        controller.close()

    assert worker_results == ["left", None]


def test_an_instruction_for_a_dead_worker_runs_nowhere():
    @as_controller(3, die)
    def worker_results(controller):
        assert controller.dead_workers == controller.replace() == []
        dying = controller.submit("die", ranks=2)
        with pytest.raises(plait.PeerError):
            dying.result()
        assert dying.sent()
        assert controller.dead_workers == [2]
        for ranks in (None, [1, 2], [2, 3]):
            refused = controller.submit("note", "refused", ranks=ranks)
            assert refused.done()
            assert not refused.sent()
            with pytest.raises(plait.PeerError, match=r"rank 2 .* died; .* to no worker") as raised:
                refused.result()
            assert raised.value.ranks == [2]
        with pytest.raises(plait.ArgumentError, match=r"rank 2 .* died, but .* takes no newcomers"):
            controller.replace()
        controller.submit("note", "kept", ranks=[1, 3])
        with pytest.raises(plait.PeerError, match=r"cluster_sync: rank 2 .* died"):
            controller.cluster_sync()
        assert controller.submit("log", ranks=[1, 3]).result() == [["kept"]] * 2
        controller.close()

    assert worker_results == ["left", None, "left"]


def test_an_error_that_blames_a_worker_waits_for_its_death_but_not_for_ever():
    leave, release = Latch(), Latch()

    def work():
        worker = plait.Worker()

        @worker.define
        def step(dies):
            if worker.group.rank == 0:
                return worker.group.barrier()
            worker.group.abort()  # Rank 1 fails as if rank 2 were lost, and the controller lags.
            (leave if dies else release).wait()
            return die() if dies else None

        worker.define(leave.arrive)
        worker.serve()

    def control():
        with plait.init(), plait.Controller() as controller:
            with pytest.raises(plait.InstructionError, match=r"on rank 1 .* rank 2 .* gave up"):
                controller.submit("step", dies=False).result()
            release.arrive()
            dying = controller.submit("step", dies=True)
            controller.submit("arrive", ranks=1)
            with pytest.raises(plait.PeerError, match=r"rank 2 .* died"):
                dying.result()
            controller.close()

    with Job(3) as job:
        for rank, main in enumerate([control, work, work]):
            job.fork(rank, main)
        job.wait(killed=[2])


def test_workers_leave_when_the_controller_dies():
    def control():
        controller = plait.Controller()
        controller.submit("rank").result()
        die()

    def work():
        with pytest.raises(plait.PeerError, match=r"the controller, rank 0 .* died"):
            serve()

    with Job(3) as job:
        for rank, main in enumerate([control, work, work]):
            job.fork(rank, main)
        job.results()


def test_wrong_arguments():
    @as_controller(1)
    def _(controller):
        loop = []
        loop.append(loop)
        for call, cause in [
            (lambda: controller.submit("rank", ranks=0), "workers are ranks 1 to 1"),
            (lambda: controller.submit("rank", ranks=[1, 1]), "twice"),
            (lambda: controller.submit("rank", ranks=[]), "empty"),
            (lambda: controller.submit(print), "name must be a string"),
            (lambda: controller.submit("echo", {1}), "cannot send a set"),
            (lambda: controller.submit("echo", loop), "contains itself"),
            (lambda: controller.submit("echo", np.array([None])), "unsupported type"),
            (plait.Controller, "already open"),
            (plait.Worker, "rank 0 is the controller"),
        ]:
            with pytest.raises(plait.ArgumentError, match=cause):
                call()
        controller.close()
        with pytest.raises(plait.CancelledError, match="closed"):
            controller.submit("rank")


def test_launch_starts_and_ends_its_workers(tmp_path):
    script = tmp_path / "worker.py"
    script.write_text("import os, plait\nw = plait.Worker()\nw.define(os.getpid)\nw.serve()\n")

    def main():
        with plait.Controller.launch([script], workers=2) as controller:
            pids = controller.submit("getpid").result()
        assert len(set(pids)) == 2
        with pytest.raises(ChildProcessError):
            os.wait()
        with pytest.raises(plait.PeerError, match="rank 1 ended with status 3 before it joined"):
            plait.Controller.launch([sys.executable, "-c", "exit(3)"], workers=1)
        with pytest.raises(plait.Error, match="cannot run no-such-program: No such file"):
            plait.Controller.launch(["no-such-program"], workers=1)

    with Job(1) as job:
        job.fork(0, main, **NO_LAUNCHER).result()


STUCK_WORKER = """
import os, subprocess, time, plait
worker = plait.Worker()
worker.define(lambda: [os.getpid(), subprocess.Popen(["sleep", "100"]).pid], name="pids")
worker.define(time.sleep)
try:
    worker.serve()
except plait.PeerError:
    open(__file__ + ".saved", "x").close()
"""


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_launched_workers_and_their_children_end_after_the_controller(tmp_path, ending):
    script, listed = tmp_path / "worker.py", tmp_path / "pids"
    script.write_text(STUCK_WORKER)
    checked = Latch()

    def main():
        controller = plait.Controller.launch([script], workers=1)
        listed.write_text(" ".join(map(str, controller.submit("pids", ranks=1).result())))
        if os.fork() == 0:  # Such as a data loader. It must not keep the workers alive.
            try:
                checked.wait()
            finally:
                os._exit(0)
        if ending == "kill":
            die()
        controller.submit("sleep", 100)
        with pytest.raises(plait.TimeoutError):
            controller.close(timeout=0.05)

    with Job(1) as job:
        try:
            job.fork(0, main, **NO_LAUNCHER).result()
            folders = [Path("/proc", pid) for pid in listed.read_text().split()]
            eventually(
                lambda: not any(map(Path.exists, folders)), "the worker and its child to end"
            )
        finally:
            checked.arrive()
    assert (tmp_path / "worker.py.saved").exists() == (ending == "kill")
