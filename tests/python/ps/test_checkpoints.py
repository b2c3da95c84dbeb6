"""Saving and loading tables: full and delta checkpoints, damaged files, and the format."""

import os
import resource
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest

import plait
import ranks
from plait import ps

from .jobs import batch, counter, on_workers, ones, run, spread

KEYS = spread(range(600))
MANIFEST = "checkpoint.plait"


def declare(job):
    return [
        job.table("a/b é", dim=5, optimizer=ps.Adam(0.1)),
        job.table("picky", dim=3, optimizer=ps.RowwiseAdagrad(0.1, lr_decay=0.1), admit_after=3),
        job.table("dense", dim=2, optimizer=ps.Ftrl(), rows=7),
    ]


def train(job, tables, steps):
    for _ in range(steps):
        for table in tables:
            keys, noise = batch((job.steps, job.index), table.dim, 150, len(KEYS))
            keys = keys % table.rows if table.rows else keys
            table.push(keys, table.pull(keys) + noise)
        job.step()


def contents(tables):
    return [(len(t), t.pull(None if t.rows else KEYS, create=False).tobytes()) for t in tables]


def train_further(job, tables):
    """Trains and evicts, so that the result also depends on optimiser state, counts and ages."""
    seen = [job.steps, contents(tables)]
    job.barrier()
    train(job, tables, 2)
    seen += [table.evict(max_age=3, min_count=3) for table in tables[:2]]
    return [*seen, contents(tables)]


def resume(path, servers, declare_first=True):
    def work(job):
        if declare_first:
            train(job, declare(job), 1)
        job.load(path)
        return train_further(job, declare(job))

    return run(work, servers, 2)[0]


def test_training_goes_on_exactly_at_any_server_count(tmp_path):
    def work(job):
        tables = declare(job)
        train(job, tables, 4)
        job.save(tmp_path / "new" / "folder")
        return train_further(job, tables)

    expected = run(work, 3, 2)[0]
    assert expected[0] == 4
    for servers in (1, 2, 3, 5):
        assert resume(tmp_path / "new/folder", servers, declare_first=servers % 2) == expected


def test_a_base_and_its_deltas_with_evictions_between_equal_a_full_save(tmp_path):
    chain, full = tmp_path / "chain", tmp_path / "full"

    def add_deltas(job, tables):
        for rule in ({"max_age": 1}, {"min_count": 4}):
            train(job, tables, 5)
            assert all(table.evict(**rule) > 0 for table in tables[:2])
            train(job, tables, 1)  # Brings back some of the evicted keys.
            job.save(chain, delta=True)

    def begin(job):
        with pytest.raises(plait.ArgumentError, match="save in full"):
            job.save(chain, delta=True)
        train(job, declare(job)[:1], 6)
        job.save(chain)
        add_deltas(job, declare(job))

    def continue_chain(job):
        job.load(chain)
        add_deltas(job, declare(job))
        job.save(full)
        with pytest.raises(plait.ArgumentError, match="saved or loaded last"):
            job.save(chain, delta=True)
        return train_further(job, declare(job))

    run(begin, 2, 2)
    expected = run(continue_chain, 3, 2)[0]
    assert resume(chain, 2) == resume(full, 2) == expected


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@on_workers(servers=2)
def test_a_delta_holds_only_changes_and_a_full_save_only_removes_its_own_files(job, tmp_path):
    table = counter(job, dim=100)
    table.pull(np.arange(1000))
    (tmp_path / "notes.rows").write_text("mine")
    job.save(tmp_path)
    base = size_of(tmp_path)
    table.push([3, 4], ones(table, [3, 4]))
    job.step()
    job.save(tmp_path, delta=True)
    assert size_of(tmp_path) - base == 2 * 416 + (tmp_path / MANIFEST).stat().st_size
    job.save(tmp_path)
    assert size_of(tmp_path) == base
    assert (tmp_path / "notes.rows").read_text() == "mine"


@on_workers(servers=2, workers=3, mode="async")
def test_a_save_while_pushes_run_holds_whole_rows(job, tmp_path):
    table = job.table("t", dim=64, optimizer=ps.Adagrad(1), init=ps.Zeros())
    keys = np.arange(5000)
    for _ in range(4):
        table.push(keys, ones(table, keys))
    job.save(tmp_path)
    table.push(keys, ones(table, keys))
    job.load(tmp_path)
    if job.is_first_worker:
        table.push(keys, ones(table, keys))  # The update depends on the accumulators.
        np.testing.assert_allclose(table.pull(keys), -sum(np.arange(1, 14) ** -0.5), rtol=1e-5)


@on_workers(servers=2, workers=2)
def test_a_missing_damaged_or_newer_file_is_refused_by_name(job, tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    tables = declare(job)
    train(job, tables, 3)
    job.save(good)
    train(job, tables, 1)
    job.save(good, delta=True)
    train(job, tables, 1)
    live = contents(tables)

    def flip(path, place):
        data = bytearray(path.read_bytes())
        data[int(place * (len(data) - 1))] ^= 0x10
        path.write_bytes(data)

    def refused(name, damage, message):
        if job.is_first_worker:
            shutil.copytree(good, bad, dirs_exist_ok=True)
            damage(bad / name)
        with pytest.raises(plait.Error, match=message) as raised:
            job.load(bad)
        assert str(bad / name) in str(raised.value)

    names = sorted(path.name for path in good.iterdir())
    assert len(names) == 2 + 3 * 2 * 2
    for name in names:
        refused(name, Path.unlink, "No such file")
        refused(name, lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged")
        refused(name, lambda path: path.write_bytes(path.read_bytes() + b"\n"), "damaged")
        refused(name, lambda path: path.write_bytes(b""), "damaged")
        for place in (0, 0.5, 1):
            refused(name, lambda path, place=place: flip(path, place), "damaged")
    newer = b"PLAITPS\n" + struct.pack("<I", 3) + bytes(100)
    refused(MANIFEST, lambda path: path.write_bytes(newer), "format version 3.*newer Plait")
    assert (job.steps, contents(tables)) == (5, live)


@on_workers()
def test_declarations_must_fit_the_checkpoint(job, tmp_path):
    job.save(tmp_path / "empty")
    counter(job, dim=2).pull(np.arange(100))
    job.save(tmp_path / "one")
    with pytest.raises(plait.MismatchError, match='has no table "counter"'):
        job.load(tmp_path / "empty")
    with pytest.raises(plait.Error, match="cannot make the folder"):
        job.save(tmp_path / "one" / MANIFEST)
    for path in ("", "a\0b", 5):
        with pytest.raises(plait.ArgumentError, match="path"):
            job.save(path)

    def declared_before(job):
        counter(job, dim=3)
        with pytest.raises(plait.MismatchError, match=r"saved: dim=2.*\n  declared: dim=3"):
            job.load(tmp_path / "one")

    def declared_after(job):
        job.load(tmp_path / "one")
        with pytest.raises(plait.MismatchError, match="declared: dim=2, optimizer=Adam"):
            job.table("counter", dim=2, optimizer=ps.Adam())

    def too_small(job):
        counter(job, max_bytes=1000)
        with pytest.raises(plait.Error, match="is full"):
            job.load(tmp_path / "one")

    for work in (declared_before, declared_after, too_small):
        run(work)


def expect_first_save(path):
    def work(job):
        job.load(path)
        assert len(counter(job, dim=64)) == 10
        job.save(path, delta=True)
        assert len(list(path.iterdir())) == 4  # What the failed save left is gone.

    run(work)


@pytest.mark.parametrize(("victim", "delta"), [(0, False), (1, True)])
def test_a_kill_during_a_save_leaves_the_previous_one(tmp_path, victim, delta):
    def main(_):
        job = ps.init()

        def kill_midway(done_bytes, total_bytes):
            if 0 < done_bytes < total_bytes:
                os.kill(job.pids[victim], signal.SIGKILL)

        with pytest.raises(plait.PeerError):  # noqa: PT012
            if job.is_server:
                job.serve()
            table = counter(job, dim=64)
            table.pull(np.arange(10))
            job.save(tmp_path)
            table.pull(np.arange(130_000))
            job.save(tmp_path, delta=delta, progress=kill_midway)

    ranks.run(2, main)
    expect_first_save(tmp_path)


def test_a_full_disk_or_an_interrupt_leaves_the_previous_save_and_a_working_job(tmp_path):
    def interrupt(done_bytes, _):
        if done_bytes > 0:
            raise KeyboardInterrupt

    def work(job):
        table = counter(job, dim=64)
        table.pull(np.arange(10))
        job.save(tmp_path)
        before = sorted(tmp_path.iterdir())
        table.pull(np.arange(1000))
        with pytest.raises(KeyboardInterrupt):
            job.save(tmp_path, delta=True, progress=interrupt)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # Python ignores SIGXFSZ.
        with pytest.raises(plait.Error, match=r"cannot write .*\.rows.*: File too large"):
            job.save(tmp_path)
        with pytest.raises(plait.Error, match="File too large"):
            table.export_safetensors(tmp_path / "table.safetensors")
        assert sorted(tmp_path.iterdir()) == before
        assert len(table) == 1000

    run(work, layout="colocated")
    expect_first_save(tmp_path)


def test_the_first_worker_shows_progress(tmp_path):
    def main(_):
        with ps.init(layout="colocated") as job:
            counter(job).pull(np.arange(1000))
            job.save(tmp_path, progress=True)
            reports = []
            job.load(tmp_path, progress=lambda *report: reports.append(report))
            job.save(tmp_path)
            return reports

    with ranks.Job(2) as job:
        first, second = job.start(main)
        assert job.results() == [[(0, 24_000), (24_000, 24_000)], []]
        assert first.output().count("Saving") == 1
        assert "24.0/24.0 kB" in first.output()
        assert second.output() == ""


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def mix(seed, value):
    bits = ((seed + 0x9E3779B97F4A7C15) * 0xD1342543DE82EF95 + value) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


@on_workers(servers=4)
def test_files_are_as_documented_and_patterned_keys_spread_evenly(job, tmp_path):
    patterns = {"run": 1, "fours": 4, "high": 2**32, "top": 2**52, "odd": -(2**32) - 1}
    for name, stride in patterns.items():
        counter(job, name, dim=1).pull(np.arange(2000) * stride)
    job.step()
    job.save(tmp_path, state={"a": b"xyz"})
    data = (tmp_path / MANIFEST).read_bytes()
    assert struct.pack("<I", crc32c(data[:-4])) == data[-4:]
    magic, version, save, steps, *chain, tables = struct.unpack_from("<8sIQQQQQI", data)
    assert (magic, version, steps, chain, tables) == (b"PLAITPS\n", 2, 1, [save, 0, 0], 5)
    at = 56
    for _ in range(tables):
        name = data[at + 4 : at + 4 + data[at]]
        at += 4 + len(name)
        layout = "<IIQQ II d 9d Idd qIQ IQI"
        options = (0, 0, 1, 1, *[0] * 8, 2, 0, 0, 0, 1, 0)
        assert struct.unpack_from(layout, data, at) == (1, 0, 0, 0, *options, 1, save, 4)
        at += struct.calcsize(layout)
        table_id = mix(len(name), int.from_bytes(name, "big"))
        for server in range(4):
            deleted, candidates, rows, checksum, _ = struct.unpack_from("<QQQII", data, at)
            at += 32
            part = (tmp_path / f"{save:016x}-{table_id:016x}-{server}.rows").read_bytes()
            assert (deleted, candidates, crc32c(part), len(part)) == (0, 0, checksum, 20 * rows)
            assert 420 < rows < 580
            for key, stamp, count, weight in struct.iter_unpack("<qIIf", part):
                assert (mix(0, key) % 2**32 * 4 >> 32, stamp, count, weight) == (server, 0, 1, 0)
    assert data[at:-4] == struct.pack("<II1sQI", 1, 1, b"a", 3, crc32c(b"xyz"))
    assert (tmp_path / f"{save:016x}-values.state").read_bytes() == b"xyz"


@pytest.mark.parametrize("servers", [1, 2, 3])
def test_a_checkpoint_of_format_version_1_opens(servers):
    """Two servers wrote it: a full save, an eviction and a delta. Never regenerate it."""

    def work(job):
        job.load(Path(__file__).with_name("checkpoint_v1"))
        items = job.table("items", dim=2, optimizer=ps.Adagrad(1), init=ps.Zeros(), admit_after=2)
        bias = counter(job, "bias", dim=1, rows=3)
        assert (job.steps, len(items)) == (2, 4)
        assert bias.pull().tolist() == [[-1], [-2], [-3]]
        keys = [-(2**63), -1, 5, 2**63 - 1, 6, 7, 9]  # 6 and 7 were evicted; 9 was seen once.
        expected = np.array([-1.8] * 4 + [0] * 3)[:, None] * [1, -1]
        np.testing.assert_allclose(items.pull(keys), expected, rtol=1e-6)
        items.push(keys, [[12, -12]] * 7)
        job.step()
        expected -= np.array([12 / 13] * 4 + [0, 0, 1])[:, None] * [1, -1]
        np.testing.assert_allclose(items.pull(keys), expected, rtol=1e-6)

    run(work, servers)


def test_deltas_go_on_top_of_format_version_1(tmp_path):
    shutil.copytree(Path(__file__).with_name("checkpoint_v1"), tmp_path, dirs_exist_ok=True)
    leftover = tmp_path / f"{1:016x}-{2:016x}-0.rows"
    leftover.touch()

    def add_deltas(job):
        job.load(tmp_path, strict=True)
        bias = counter(job, "bias", dim=1, rows=3)
        for _ in range(2):
            bias.push([1], [[1]])
            job.step()
            job.save(tmp_path, delta=True)

    def resume(job):
        job.load(tmp_path)
        with pytest.raises(plait.ArgumentError, match=r'"items" comes from .* format version 1'):
            job.tables()
        items = job.table("items", dim=2, optimizer=ps.Adagrad(1))
        assert (job.steps, len(items)) == (4, 4)
        assert job.tables()["bias"].pull().tolist() == [[-1], [-4], [-3]]

    run(add_deltas, 3)
    assert not leftover.exists()
    run(resume, 2)


@on_workers()
def test_a_delta_is_refused_once_the_full_save_is_gone(job, tmp_path):
    counter(job)
    job.save(tmp_path)
    (first,) = tmp_path.glob("*.rows")
    for _ in range(3):
        job.save(tmp_path, delta=True)
    first.unlink()
    with pytest.raises(plait.Error, match=f"{first.name}.*save in full"):
        job.save(tmp_path, delta=True)
