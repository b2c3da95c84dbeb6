"""Reading a checkpoint without a job: plait.ps.open() and `plait inspect`."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import plait
import ranks
from plait import cli, ps
from process_info import status_bytes

from .jobs import counter, on_workers, ones, run
from .test_checkpoints import KEYS, MANIFEST, contents, declare, train

VERSION_1 = Path(__file__).with_name("checkpoint_v1")
VERSION_2 = Path(__file__).with_name("checkpoint_v2")


def served_contents(served, tables):
    return contents([served[table.name] for table in tables])


@on_workers(servers=3)
def test_it_gives_the_jobs_rows_through_deltas_evictions_and_full_saves(job, tmp_path):
    tables = declare(job)
    train(job, tables, 4)
    job.save(tmp_path, state={"round": -1})
    served = ps.open(tmp_path)
    assert served.refresh() is False
    for index, deltas in enumerate([1, 3, 0, 2]):
        before, state = contents(tables), served.state
        assert served_contents(served, tables) == before
        if index == 1:
            tables.append(job.table("half", 5, dtype="bfloat16", init=ps.Uniform(), seed=3))
        known = set(tmp_path.glob("*.rows"))
        for _ in range(deltas or 1):
            train(job, tables, 3)
            assert tables[0].evict(max_age=1) > 0
            train(job, tables, 1)
            tables[1].evict(max_age=1)
            job.save(tmp_path, state={"round": index}, delta=deltas > 0)
        assert served_contents(served, tables[: len(before)]) == before
        assert served.state is state
        assert served_contents(ps.open(tmp_path), tables) == contents(tables)
        reports = []
        assert served.refresh(progress=lambda *report: reports.append(report))  # noqa: B023
        new_bytes = sum(map(os.path.getsize, set(tmp_path.glob("*.rows")) - known))
        assert reports[-1] == (new_bytes, new_bytes)
        assert (served.steps, served.state) == (job.steps, {"round": index})
    assert served_contents(served, tables) == contents(tables)

    half, dense = served["half"], served.tables["dense"]
    assert (half.dim, half.rows, half.dtype, dense.rows) == (5, None, "bfloat16", 7)
    assert half.checkpoint is served
    assert half.pull(KEYS[:6].reshape(2, 3)).shape == (2, 3, 5)
    assert half.pull([]).shape == (0, 5)
    for call, message in [
        (lambda: dense.pull([7]), "from 0 to 6"),
        (lambda: half.pull([1], create=True), "read-only"),
        (half.pull, "needs keys"),
        (lambda: half.pull([0.5]), "must be int64"),
        (lambda: served.pull({"item": [1]}), 'has no table "item"'),
        (lambda: ps.open(tmp_path, interval=0), "interval is 0 s"),
        (lambda: ps.open(""), "path"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            call()
    with pytest.raises(KeyError, match="no table 'item'"):
        served["item"]
    rows = dense.pull()
    served.close()
    for call in (dense.pull, served.refresh):
        with pytest.raises(plait.CancelledError, match="is closed"):
            call()
    assert rows.tobytes() == contents(tables)[2][1]


@on_workers(layout="colocated")
def test_pulls_see_whole_versions_while_it_follows(job, tmp_path):
    keys = np.arange(6000)  # A delta of them is merged in several portions.
    tables = [counter(job, "a", 32), counter(job, "b", 32, rows=len(keys))]
    job.save(tmp_path)
    served, stop = ps.open(tmp_path, follow=True, interval=0.001), threading.Event()

    def keep_pulling():
        seen = [0]
        while not stop.is_set():
            a, b = served.pull({"a": keys[::7], "b": keys[::-7]}).values()
            assert a.min() == a.max() == b.min() == b.max() <= seen[-1]
            seen.append(a[0, 0])

    with served, ThreadPoolExecutor(2) as threads:
        pullers = [threads.submit(keep_pulling) for _ in range(2)]
        try:
            for step in range(1, 13):
                for table in tables:
                    table.push(keys, ones(table, keys))
                job.step()
                job.save(tmp_path, state={"step": step}, delta=step % 5 != 0)
                if step % 3 == 0:
                    ranks.eventually(lambda: served.steps == job.steps, "the follower")
        finally:
            stop.set()
        for puller in pullers:
            puller.result()
        assert (served["a"].pull(keys) == -12).all()
        if (child := os.fork()) == 0:
            with pytest.raises(plait.ArgumentError, match="does not survive a fork"):
                served.refresh()
            served.close()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_damaged_or_half_copied_checkpoint_leaves_the_old_version_in_service(tmp_path, capfd):
    source, folder = tmp_path / "source", tmp_path / "served"

    def work(job):
        table = counter(job)
        for step in range(1, 5):
            table.push([1, step], ones(table, [1, step]))
            job.step()
            job.save(source, state={"step": step}, delta=step in (2, 3))
            shutil.copytree(source, tmp_path / str(step))

    run(work)
    shutil.copytree(tmp_path / "1", folder)
    with ps.open(folder) as served:
        for newer in (tmp_path / "3", tmp_path / "4"):
            old = served.steps, served["counter"].pull(range(5)).tolist(), dict(served.state)
            names = {path.name for path in newer.iterdir() if not (folder / path.name).exists()}
            for name in {MANIFEST} | names - {path.name for path in newer.glob("*-0.manifest")}:
                good = (newer / name).read_bytes()
                for bad in (None, good[:-1], good[:-1] + bytes([good[-1] ^ 1])):
                    shutil.copytree(newer, folder, dirs_exist_ok=True)
                    (folder / name).unlink() if bad is None else (folder / name).write_bytes(bad)
                    with pytest.raises(plait.Error, match=name):
                        served.refresh()
                    rows = served["counter"].pull(range(5)).tolist()
                    assert (served.steps, rows, served.state) == old
                    assert cli.main(["inspect", str(folder)]) == 1
                    assert name in capfd.readouterr().out
            shutil.copytree(newer, folder, dirs_exist_ok=True)
            assert served.refresh()
        assert served["counter"].pull(range(5))[:, 0].tolist() == [0, -5, -1, -1, -1]

    link, errors = tmp_path / "latest", []
    link.symlink_to(tmp_path / "2")
    with ps.open(link, follow=True, interval=0.001) as served:
        link.unlink()
        ranks.eventually(lambda: errors.append(capfd.readouterr().err) or any(errors), "a warning")
        assert served.steps == 2
        link.symlink_to(tmp_path / "4")
        ranks.eventually(lambda: served.steps == 4, "the follower")
    assert ("".join(errors) + capfd.readouterr().err).count("old version stays in service") == 1


def test_it_holds_only_the_weights_in_their_own_type(tmp_path):
    rows, dim = 2000, 2048

    def work(job):
        job.table("t", dim, optimizer=ps.Adagrad(), dtype="bfloat16").pull(np.arange(rows))
        job.save(tmp_path)

    def main(_):
        before = status_bytes("VmRSS")
        served = ps.open(tmp_path)
        return (status_bytes("VmRSS") - before) / len(served["t"]) / dim

    run(work, layout="colocated")
    assert 2 <= ranks.run(1, main)[0] < 3.5  # Bytes a weight. With the optimiser's it is 6.


def test_format_version_1_needs_its_initialisers_for_unknown_keys():
    with ps.open(VERSION_1) as served:
        assert (served.steps, served.state, len(served["items"])) == (2, {}, 4)
        assert served["bias"].pull().tolist() == [[-1], [-2], [-3]]
        np.testing.assert_allclose(served["items"].pull([5]), [[-1.8, 1.8]], rtol=1e-6)
        with pytest.raises(plait.ArgumentError, match="no row for key 6, and format version 1"):
            served["items"].pull([5, 6])
    expected = run(lambda job: job.table("items", 2, seed=4).pull([6, 9]))[0]
    with ps.open(VERSION_1, init={"items": (ps.Normal(), 4)}) as served:
        np.testing.assert_array_equal(served["items"].pull([6, 9]), expected)
    with pytest.raises(plait.ArgumentError, match='no table "item"'):
        ps.open(VERSION_1, init={"item": ps.Zeros()})


def test_inspect_lists_both_format_versions(capsys):
    def inspect(folder):
        assert cli.main(["inspect", "--json", str(folder)]) == 0
        found = json.loads(capsys.readouterr().out)
        files = [*folder.glob("*.rows"), *folder.glob("*.state")]
        assert found["bytes"] == sum(map(os.path.getsize, files))
        tables = [(table["name"], table["rows"], table["lr"]) for table in found["tables"]]
        return found["version"], found["deltas"], tables, [each["name"] for each in found["state"]]

    assert inspect(VERSION_1) == (1, 1, [("bias", 3, None), ("items", 4, None)], [])
    assert inspect(VERSION_2) == (
        2,
        1,
        [("half", 3, 1), ("items", 2, 2)],
        ["dense", "epoch", "raw"],
    )
    assert cli.main(["inspect", str(VERSION_2)]) == 0
    text = capsys.readouterr().out
    assert "Table 'items': 2 rows" in text
    assert "init=Uniform(low=1, high=1), seed=7, admit_after=2" in text


def test_inspect_keeps_names_as_text_and_names_every_damaged_file(tmp_path, capsys):
    name = "\x1b[2J[red]\x9b\n"

    def work(job):
        counter(job, name).pull(np.arange(50))
        job.save(tmp_path, state={name: 1})

    run(work, servers=2)
    for path in (damaged := [*tmp_path.glob("*.rows"), *tmp_path.glob("*.state")]):
        path.write_bytes(path.read_bytes()[::-1])
    assert cli.main(["inspect", str(tmp_path)]) == 1
    text = capsys.readouterr().out
    assert text.replace("\n", "").isprintable()
    assert f"Table {name!r}" in text
    assert text.count("FAIL") == sum(path.name in text for path in damaged) == 3
    assert cli.main(["inspect", "--json", str(tmp_path)]) == 1
    assert json.loads(capsys.readouterr().out)["state"][0]["name"] == name
    assert cli.main(["inspect", str(tmp_path / "absent")]) == 2
