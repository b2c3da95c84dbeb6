"""A checkpoint's state beside its rows, its description of its tables, and checks on load."""

import os
import signal
import subprocess
import sys
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import plait
import ranks
from plait import ps
from plait.ps._state import in_checkpoint

from .jobs import counter, on_workers, ones, run
from .test_checkpoints import contents, declare, train, train_further


class Position:
    def __init__(self, value, refused=None):
        self.value, self.refused = value, refused

    def state_dict(self):
        assert in_checkpoint.get()
        return {"value": self.value}

    def load_state_dict(self, state):
        assert in_checkpoint.get()
        self.value = state["value"]
        if self.value == self.refused:
            raise ValueError("no such position")


def state_file(folder):
    (path,) = folder.glob("*.state")
    return path


@on_workers(servers=2, workers=2)
def test_the_first_workers_state_returns_on_all_and_only_the_latest_is_kept(job, tmp_path):
    plain = {"epoch": 3, "": None, "é": {1: (2.5, "x"), "q": deque([b"y"], 4)}, "big": 2**3000}
    plain |= {"raw": b"\0raw", "none": b"", "magic": b"PLAITPY\nx", "set": {1j}}
    array = np.arange(12, dtype=np.int16).reshape(3, 4).T
    job.save(tmp_path, state=plain | {"array": array, "position": Position(10 + job.index)})
    position = Position(0)
    loaded = job.load(tmp_path, state={"position": position, "epoch": 0})
    assert (position.value, loaded["position"], in_checkpoint.get()) == (10, {"value": 10}, False)
    assert {name: loaded[name] for name in plain} == plain
    np.testing.assert_array_equal(loaded["array"], array, strict=True)
    assert loaded["array"].flags.writeable

    with pytest.raises(plait.ArgumentError, match="a delta without state would drop"):
        job.save(tmp_path, delta=True)
    for epoch in range(3):
        job.save(tmp_path, state={"epoch": epoch}, delta=True)
        assert state_file(tmp_path).stat().st_size < 100
        assert job.load(tmp_path) == {"epoch": epoch}
    job.save(tmp_path, state={}, delta=True)
    assert (job.load(tmp_path), list(tmp_path.glob("*.state"))) == ({}, [])


@on_workers(workers=2)
def test_state_that_cannot_be_saved_fails_on_all_workers_and_keeps_the_last_save(job, tmp_path):
    job.save(tmp_path, state={"epoch": 1})
    endless, broken = [], Position(0)
    endless.append(endless)
    del broken.value
    for state, message in [
        ({"a": {"b": [print]}}, r"save a\.b\.0, which is a builtin"),
        ({"a": np.array(["text"])}, "which is a ndarray"),
        ({"a": endless}, "a contains itself"),
        ({"a": broken}, "cannot save state 'a': AttributeError"),
        ({5: 1}, "must be text, not 5"),
        (Position(0), "must be a dict by name"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            job.save(tmp_path, state=state if job.is_first_worker else {})
    assert job.load(tmp_path) == {"epoch": 1}
    assert len(list(tmp_path.iterdir())) == 2


@on_workers(servers=2, workers=2, replicas=2)
def test_a_failed_load_raises_on_all_workers_and_changes_nothing(job, tmp_path):
    tables = declare(job)
    train(job, tables, 2)
    job.save(tmp_path, state={"a": Position(1), "b": Position(2)})
    train(job, tables, 1)
    live = contents(tables)

    def refused(message, refuser=None, **more):
        state = {"a": Position(8), "b": Position(9, 2 if job.index == refuser else None)}
        with pytest.raises(plait.Error, match=message) as raised:
            job.load(tmp_path, state=state | more)
        assert [each.value for each in state.values()] == [8, 9]
        assert (job.steps, contents(tables)) == (3, live)
        assert isinstance(raised.value.__cause__, ValueError) == (job.index == refuser)

    def flip(path):
        job.barrier()
        if job.is_first_worker:
            data = path.read_bytes()
            path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    refused("no state 'c'\n  saved: 'a', 'b'", c=Position(0))
    for refuser in (0, 1):
        refused("cannot restore state 'b': ValueError: no such position", refuser)
    flip(max(tmp_path.glob("*.rows"), key=os.path.getsize))
    refused(r"\.rows.* is damaged")
    flip(state_file(tmp_path))
    refused(r'\.state" is damaged: the checksum of state "b"')


def test_a_kill_in_a_save_leaves_the_rows_and_the_state_of_one_step(tmp_path):
    def main(_):
        job = ps.init(layout="colocated")
        table = counter(job)
        for step, progress in enumerate([None, None, lambda done, _: done and ranks.die()], 1):
            table.push([1], ones(table, [1]))
            job.step()
            job.save(tmp_path, state={"step": step}, delta=step > 1, progress=progress)

    def resume(job):
        assert len(list(tmp_path.glob("*.state"))) == 2
        assert (job.load(tmp_path), counter(job).pull([1])[0, 0]) == ({"step": 2}, -2)
        job.save(tmp_path, state={"step": 2}, delta=True)
        kinds = sorted(path.suffix for path in tmp_path.iterdir())
        assert kinds == [".manifest"] * 2 + [".plait"] + [".rows"] * 3 + [".state"]

    with ranks.Job(1) as job:
        job.start(main)
        job.wait(killed=[0])
    run(resume)


def test_training_goes_on_exactly_without_declarations(tmp_path):
    def tables_of(job):
        adamw = ps.Adam(0.1, betas=(0.5, 0.7), weight_decay=0.3, decoupled_weight_decay=True)
        options = {"init": ps.Uniform(1, 2), "seed": -5, "dtype": "bfloat16", "optimizer": adamw}
        return [*declare(job), job.table("half", 3, **options)]

    def work(job):
        tables = tables_of(job)
        tables[1].lr = 0.5
        train(job, tables, 3)
        tables[0].lr = 0.25  # The servers get it only with the next step.
        job.save(tmp_path)
        assert all(job.tables()[table.name] is table for table in tables)
        return train_further(job, tables)

    def resume(job):
        assert job.tables() == {}
        job.barrier()
        job.load(tmp_path)
        tables = [job.tables()[name] for name in ("a/b é", "picky", "dense", "half")]
        assert [(t.dim, t.rows, t.lr) for t in tables[:3]] == [
            (5, None, 0.25),
            (3, None, 0.5),
            (2, 7, 0.1),
        ]
        assert tables[3].dtype == "bfloat16"
        tables[0].lr = 7
        job.load(tmp_path)
        result = train_further(job, tables)
        job.barrier()
        assert tables_of(job) == tables  # The program's settings then replace the saved ones.
        assert tables[0].lr == 0.1
        return result

    expected = run(work, 2, 2)
    assert run(resume, 3, 2) == expected


@on_workers()
def test_a_load_must_fit_the_tables_that_are_in_use_without_a_declaration(job, tmp_path):
    job.save(tmp_path / "none")
    for dim in (2, 3):
        run(lambda job, dim=dim: (counter(job, dim=dim), job.save(tmp_path / str(dim)))[1])
    job.load(tmp_path / "2")
    table = job.tables()["counter"]
    for name, message in [("3", "saved: dim=3"), ("none", 'does not describe table "counter"')]:
        with pytest.raises(plait.MismatchError, match=message):
            job.load(tmp_path / name)
    assert table.pull([1]).shape == (1, 2)


def test_a_declaration_that_departs_from_the_checkpoint_warns_or_is_refused(tmp_path):
    saved = {"dim": 2, "init": ps.Zeros(), "optimizer": ps.Adagrad(0.1)}
    departures = {
        "init": ({"init": ps.Normal()}, 'table "init" is declared with another init'),
        "seed": ({"seed": 1}, 'table "seed" is declared with another seed'),
        "picky": ({"admit_after": 2}, 'table "picky" is declared with other options'),
        "item": ({}, 'table "item" is not in the loaded checkpoint'),
    }

    def declare_all(job, strict):
        job.table("items", **saved | {"optimizer": ps.Adagrad(0.5), "max_bytes": 10**6})
        for name, (options, message) in departures.items():
            if not strict:
                job.table(name, **saved | options)
                continue
            with pytest.raises(plait.MismatchError, match=message):
                job.table(name, **saved | options)

    def main(_):
        with ps.init(layout="colocated") as job:
            for name in ("items", "init", "seed", "picky"):
                job.table(name, **saved)
            job.save(tmp_path)
            job.load(tmp_path, strict=True)
        with ps.init(layout="colocated") as job:
            job.load(tmp_path, strict=True)
            declare_all(job, strict=True)
            assert "item" not in job.tables()
            job.load(tmp_path)
            for _ in range(2):
                declare_all(job, strict=False)
        with ps.init(layout="colocated") as job:
            job.table("seed", **saved, seed=2)
            with pytest.raises(plait.MismatchError, match="another seed"):
                job.load(tmp_path, strict=True)
            assert list(job.tables()) == ["seed"]
            job.load(tmp_path)

    with ranks.Job(1) as job:
        (process,) = job.start(main)
        job.results()
        output = process.output()
    assert [output.count(message) for _, message in departures.values()] == [1, 2, 1, 1]
    assert output.count("warning") == 5
    assert 'saved: "init", "items", "picky", "seed"' in output


@pytest.mark.parametrize("servers", [1, 3])
def test_a_checkpoint_of_format_version_2_opens(servers):
    """Two servers wrote it: a full save, an eviction and a delta. Never regenerate it."""

    def work(job):
        loaded = job.load(Path(__file__).with_name("checkpoint_v2"))
        assert (job.steps, loaded["epoch"], loaded["raw"]) == (2, 2, b"\0\xff")
        assert loaded["dense"]["weight"].tolist() == [[1, 2], [3, 4]]
        items, half = job.tables()["items"], job.tables()["half"]
        assert (len(items), items.lr, half.dtype, half.rows) == (2, 2, "bfloat16", 3)
        assert half.pull().tolist() == [[-1] * 3, [-2] * 3, [-3] * 3]
        keys = [-(2**63), 5, 6, 9]  # 6 was evicted; 9 was seen once.
        expected = np.array([[-0.8], [-0.8], [1], [1]])
        np.testing.assert_allclose(items.pull(keys), expected, rtol=1e-6)
        items.push(keys, [[12]] * 4)
        job.step()
        expected -= [[24 / 13], [24 / 13], [0], [2]]
        np.testing.assert_allclose(items.pull(keys), expected, rtol=1e-6)

    run(work, servers)


def test_only_the_use_of_a_saved_tensor_needs_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    run(lambda job: job.save(tmp_path, state={"tensor": torch.ones(2), "epoch": 1}))
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy, plait.cli, plait.ps
        assert plait.cli.main(["inspect", "."]) == 0
        with plait.ps.init(layout="colocated") as job:
            loaded = job.load(".")
            job.save("other", state={"array": numpy.ones(2), "epoch": loaded["epoch"]})
        assert plait.ps.open("other").state["array"].sum() == 2
        loaded["tensor"]
    """
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert ended.stderr.endswith(b"state 'tensor' holds tensors, so it needs PyTorch\n")


def test_a_model_resumes_exactly_with_or_without_its_wrappers(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torch._dynamo")  # Once, before the forks.
    nn, dist = torch.nn, torch.distributed

    def make(seed, wrapped, width=3):
        torch.manual_seed(seed)
        wrap = torch.compile if wrapped else lambda module, backend: module
        block = nn.ModuleDict({"module": wrap(nn.BatchNorm1d(3), backend="eager")})
        model = nn.Sequential(nn.Linear(2, 3), block, nn.Linear(3, width).bfloat16())
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        if wrapped:
            model = wrap(nn.parallel.DistributedDataParallel(model), backend="eager")
        return {"schedule": schedule, "model": model, "optimizer": optimizer}

    def advance(state):
        for _ in range(2):
            for parameter in state["model"].parameters():
                parameter.grad = parameter.detach() + 1
            state["optimizer"].step()
            state["schedule"].step()
        return [parameter.tolist() for parameter in state["model"].parameters()]

    def work(job):
        torch.set_num_threads(1)
        plait.torch.build_adapter()
        dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
        for wrapped in (False, True):
            state = make(0, wrapped)
            advance(state)
            job.save(tmp_path, state=state)
            expected = advance(state)
            for other in (make(1, False), make(1, True)):
                loaded = job.load(tmp_path, state=other)
                assert advance(other) == expected
                assert "1.module.running_mean" in loaded["model"]
                assert loaded["model"]._metadata["1.module"] == {"version": 2}
            wider = make(2, wrapped, width=4)
            with pytest.raises(plait.MismatchError, match=r"(?s)'model'.*size mismatch"):
                job.load(tmp_path, state=dict(reversed(wider.items())))
            assert advance(wider) == advance(make(2, wrapped, width=4))
        dist.destroy_process_group()

    run(work, layout="colocated")


def test_a_delta_with_state_survives_the_loss_of_a_server_that_has_a_replica(tmp_path):
    def main(_):
        with ps.init(servers=2, replicas=2) as job:
            if job.is_server:
                return job.serve()
            table, victims = counter(job), [job.pids[0]]

            def kill_once(*_):
                if victims:
                    os.kill(victims.pop(), signal.SIGKILL)

            for step, progress in enumerate([None, kill_once, None], 1):
                table.push(range(50), ones(table, range(50)))
                job.step()
                job.save(tmp_path, state={"step": step}, delta=step > 1, progress=progress)

    with ranks.Job(3) as job:
        job.start(main)
        job.results(killed=[0])
    with ps.open(tmp_path) as served:
        assert served.state == {"step": 3}
        assert (served["counter"].pull(range(50)) == -3).all()
    assert len(list(tmp_path.iterdir())) == 3 * 3 + 1  # Nothing is left of the first attempt.


def test_a_model_with_tables_resumes_exactly_and_is_served(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torch._dynamo")  # Once, before the forks.
    ids = torch.arange(12).view(4, 3)

    def make(table):
        return torch.nn.Sequential(plait.torch.EmbeddingBag(table), torch.nn.Linear(4, 1))

    def advance(state):
        for _ in range(2):
            state["model"](ids).square().sum().backward()
            for name in ("dense", "sparse", "schedule"):
                state[name].step()
            state["dense"].zero_grad()
        return state["model"](ids).tolist()

    def work(job, resumes):
        torch.set_num_threads(1)
        torch.manual_seed(resumes)
        model = make(job.table("items", 4, optimizer=ps.Adagrad(0.5)))
        state = {"model": model, "dense": torch.optim.Adam(model.parameters(), 0.1)}
        state["sparse"] = plait.torch.TableOptimizer(model)
        state["schedule"] = torch.optim.lr_scheduler.ExponentialLR(state["sparse"], 0.5)
        if resumes:
            job.load(tmp_path, state=state, strict=True)
            return advance(state)
        outputs = advance(state)
        job.save(tmp_path, state=state)
        with ps.open(tmp_path) as served:
            serving = make(served["items"])
            serving.load_state_dict(served.state["model"])
            assert serving(ids).tolist() == outputs
        return advance(state)

    first, second = (run(partial(work, resumes=each), layout="colocated") for each in (0, 1))
    assert first == second
