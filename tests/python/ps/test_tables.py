"""A table's rows: keys, initial values, optimizers, admission, eviction and memory use."""

import math
import resource
import threading
from pathlib import Path

import numpy as np
import pytest

import plait
import ranks
from plait import ps
from process_info import reset_peak, status_bytes

from .jobs import batch, counter, keys_of, on_workers, ones, run, spread

EXTREMES = keys_of(0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1, -(2**32))
OPTIMIZERS = [
    ps.SGD(0.1),
    ps.Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    ps.RowwiseAdagrad(0.1),
    ps.Adam(0.1),
    ps.SGD(0.1, weight_decay=0.3),
    ps.Adagrad(0.1, weight_decay=0.3),
    ps.RowwiseAdagrad(0.1, weight_decay=0.3),
    ps.Adam(0.1, weight_decay=0.3),
    ps.Adam(0.1, weight_decay=0.3, decoupled_weight_decay=True),
    ps.Ftrl(0.5, l1=0.8, l2=0.1),
]


@on_workers(servers=3)
def test_any_key_has_its_own_row_through_growth(job):
    table = counter(job)
    keys = np.unique(np.concatenate([EXTREMES, np.arange(150_000) << 32, spread(range(150_000))]))
    marks = np.arange(2 * len(keys), dtype=np.float32).reshape(-1, 2)
    for part in np.array_split(np.random.default_rng(0).permutation(len(keys)), 7):
        table.push(keys[part], -marks[part])
        job.step()
    assert len(table) == len(keys)
    np.testing.assert_array_equal(table.pull(keys), marks)


def test_an_untrained_key_has_one_value_at_any_server_count():
    keys = np.concatenate([EXTREMES, np.arange(2, 500)])

    def rows(job):
        table = job.table("items", dim=19, seed=5)
        unstored = table.pull(keys[::-1], create=False)[::-1]
        assert len(table) == 0
        np.testing.assert_array_equal(table.pull(keys), unstored)
        np.testing.assert_array_equal(table.pull(keys), unstored)
        assert not (job.table("users", dim=19, seed=5).pull(keys) == unstored).all(axis=1).any()
        return unstored

    (one,), (three, other) = run(rows), run(lambda job: rows(job) if job.index else 0, 3, 2)
    assert three == 0
    np.testing.assert_array_equal(one, other)
    (reseeded,) = run(lambda job: job.table("items", dim=19, seed=6).pull(keys))
    assert not (reseeded == one).all(axis=1).any()


@on_workers()
def test_initial_rows_have_their_distributions(job):
    keys = np.arange(4000)
    normal = job.table("n", dim=50, init=ps.Normal(mean=1, std=2)).pull(keys).astype(float)
    uniform = job.table("u", dim=50, init=ps.Uniform(-1, 3)).pull(keys)
    quantiles = (np.arange(normal.size) + 0.5) / normal.size
    cdf = np.vectorize(math.erf)((np.sort(normal, axis=None) - 1) / 2 / math.sqrt(2)) / 2 + 0.5
    assert np.abs(cdf - quantiles).max() < 0.005
    assert np.abs((np.sort(uniform, axis=None) + 1) / 4 - quantiles).max() < 0.005
    assert 4 < np.abs(normal - 1).max() / 2 < 5.5
    assert np.abs(np.corrcoef(normal.T) - np.eye(50)).max() < 0.08
    assert abs(np.corrcoef(normal[1:].ravel(), normal[:-1].ravel())[0, 1]) < 0.01
    assert not job.table("z", dim=3, init=ps.Zeros()).pull(keys).any()


def reference_update(optimizer, state, w, g, count):
    """One row's update in float64, as the papers give it."""
    if getattr(optimizer, "decoupled_weight_decay", False):
        w = w * (1 - optimizer.lr * optimizer.weight_decay)
    else:
        g = g + getattr(optimizer, "weight_decay", 0) * w
    if isinstance(optimizer, ps.SGD):
        return w - optimizer.lr * g
    if isinstance(optimizer, ps.Adagrad | ps.RowwiseAdagrad):
        squares = g**2 if isinstance(optimizer, ps.Adagrad) else np.mean(g**2)
        state["sum"] = state.get("sum", optimizer.initial_accumulator_value) + squares
        rate = optimizer.lr / (1 + (count - 1) * optimizer.lr_decay)
        return w - rate * g / (np.sqrt(state["sum"]) + optimizer.eps)
    if isinstance(optimizer, ps.Adam):
        b1, b2 = optimizer.betas
        state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        state["v"] = b2 * state.get("v", 0) + (1 - b2) * g**2
        rate = optimizer.lr * math.sqrt(1 - b2**count) / (1 - b1**count)
        return w - rate * state["m"] / (np.sqrt(state["v"]) + optimizer.eps)
    old = state.get("n", 0)
    n = state["n"] = old + g**2
    z = state["z"] = state.get("z", 0) + g - (np.sqrt(n) - np.sqrt(old)) / optimizer.lr * w
    divisor = (optimizer.beta + np.sqrt(n)) / optimizer.lr + optimizer.l2
    return np.where(np.abs(z) <= optimizer.l1, 0, (np.sign(z) * optimizer.l1 - z) / divisor)


def train_every_optimizer(job):
    results = []
    for number, optimizer in enumerate(OPTIMIZERS):
        for dim in (1, 16, 309):
            table = job.table(f"{number}/{dim}", dim=dim, optimizer=optimizer, init=ps.Normal(0, 1))
            known = spread(range(60))
            weights = dict(zip(known, table.pull(known, create=False).astype(float), strict=True))
            states = {key: {} for key in known}
            for count in range(1, 7):
                # With one key, one server gets no push. Its step count must still advance.
                keys, gradients = batch(count, dim, count=1 if count == 3 else 40)
                table.push(keys, gradients)
                job.step()
                for key in np.unique(keys):
                    total = gradients[keys == key].sum(axis=0, dtype=float)
                    weights[key] = reference_update(
                        optimizer, states[key], weights[key], total, count
                    )
            results.append(table.pull(known))
            np.testing.assert_allclose(results[-1], list(weights.values()), rtol=1e-4, atol=1e-5)
    assert (results[-1] == 0).any()  # FTRL's l1.
    return results


def test_optimizers_follow_their_rules_with_equal_bits_on_every_instruction_set():
    flags = Path("/proc/cpuinfo").read_text().split()
    (best,) = run(train_every_optimizer, servers=2)
    others = [run(train_every_optimizer, mode="async", variables={"PLAIT_ISA": "baseline"})]
    if "avx2" in flags:
        others.append(run(train_every_optimizer, variables={"PLAIT_ISA": "avx2"}))
    for (other,) in others:
        assert [rows.tobytes() for rows in other] == [rows.tobytes() for rows in best]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_rate_changes_while_training(mode):
    def work(job):
        table = counter(job)
        for lr in (1, 0.5, 0):
            table.lr = lr
            table.push([3], [[1, 2]])
            job.step()
        with pytest.raises(plait.ArgumentError, match="lr is -1, but must be 0 or more"):
            table.lr = -1
        return table.lr, table.pull([3]).tolist()

    assert run(work, servers=2, mode=mode) == [(0, [[-1.5, -3]])]


@on_workers(servers=2)
def test_keys_and_gradients_of_any_shape_and_stride(job):
    table = counter(job, dim=3)
    keys = np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)[::-2]
    gradients = np.random.default_rng(0).normal(size=(3, *keys.shape)).astype(np.float32)
    gradients = np.moveaxis(gradients, 0, -1)
    gradients.flags.writeable = False
    table.push(keys, gradients)
    table.push(np.empty(0, np.int64), np.empty((0, 3), np.float32))
    job.step()
    np.testing.assert_array_equal(table.pull(keys), -gradients)
    assert table.pull([]).shape == (0, 3)
    assert table.pull(np.int64(5)).shape == (3,)


@on_workers(servers=2, mode="async")
def test_a_push_copies_its_arguments_and_rows_outlive_the_job(job):
    table = counter(job, dim=64)
    keys = np.arange(20_000)
    gradients = ones(table, keys)
    table.push(keys, gradients)
    upcoming = table.prefetch(keys)
    keys[:], gradients[:] = 0, 7
    rows = upcoming.wait()
    with pytest.raises(plait.ArgumentError, match="only once"):
        upcoming.wait()
    table.prefetch(np.arange(50_000))  # Dropped, and still under way at the close.
    job.close()
    assert (rows == -1).all()


@on_workers(servers=2, mode="async")
def test_a_wrong_call_is_refused_and_changes_no_row(job):
    table = counter(job, name="items")
    keys = np.arange(1000)
    good = ones(table, keys)

    def with_bad_value(value):
        gradients = good.copy()
        gradients[-1, 1] = value
        return gradients

    for bad_keys, gradients, message in [
        (keys, good[1:], r"shape \(999, 2\), but keys of shape \(1000,\) need \(1000, 2\)"),
        (keys, good.T, "shape"),
        (keys, good.astype(np.float64), "must be float32, not float64"),
        (keys, good.astype(">f4"), "must be float32"),
        (keys.astype(np.float32), good, "keys of table 'items' must be int64 .*, not float32"),
        ([2**64], good[:1], "must be int64"),
        (["a"], good[:1], "must be int64"),
        (None, good, "sparse, so it needs keys"),
        (keys, None, "must be float32"),
        (
            keys,
            with_bad_value(np.nan),
            r'"items": the gradient of key 999 \(row 999 of the batch\) is NaN',
        ),
        (keys // 2, with_bad_value(-np.inf), "key 499 .* is infinite; nothing was sent"),
        (keys // 2, good * 3e38, "repeated key add up to infinity"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            table.push(bad_keys, gradients)
    job.step()
    assert len(table) == 0

    for options, message in [
        ({"dim": 0}, "dim is 0, but must be from 1 to 1048576"),
        ({"dim": 2.5}, "dim must be an integer"),
        ({"name": ""}, "from 1 to 256 bytes"),
        ({"name": "\ud800"}, "must be text"),
        ({"optimizer": "adam"}, "optimizer must be one of"),
        ({"optimizer": ps.SGD(math.nan)}, "lr is nan"),
        ({"optimizer": ps.Ftrl(0)}, "lr is 0, but must be more than 0"),
        ({"optimizer": ps.Adam(betas=(0.9, 1))}, "second beta is 1"),
        ({"optimizer": ps.Adagrad(eps=0)}, "eps is 0"),
        ({"optimizer": ps.SGD(weight_decay=-1)}, "weight_decay is -1, but must be 0 or more"),
        ({"optimizer": ps.Adam(decoupled_weight_decay=0.1)}, "must be True or False"),
        ({"init": ps.Uniform(1, 0)}, "at least low"),
        ({"init": ps.Normal(std="1")}, "std must be a number"),
        ({"rows": 5, "admit_after": 2}, "be 1 in a dense table"),
        ({"rows": 10**6, "max_bytes": 1000}, "is full"),
        ({"rows": 2**40}, "at most 4294967294 rows"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            job.table(**{"name": "other", "dim": 4, **options})


def test_workers_that_declare_a_table_differently():
    def work(job):
        try:
            table = job.table("items", dim=4, optimizer=ps.Adagrad(lr=0.1 + job.index))
        except plait.MismatchError as error:
            return str(error)
        assert len(table) == 0
        return None

    (message,) = filter(None, run(work, servers=3, workers=2))
    assert 'table "items" is declared in two ways' in message
    assert "Adagrad(lr=0.1, eps=1e-10)" in message
    assert "Adagrad(lr=1.1, eps=1e-10)" in message


@on_workers(servers=3, workers=2)
def test_dense_tables_share_the_interface(job):
    for rows in (2, 10, 5000):
        table = job.table(f"dense{rows}", dim=40, rows=rows, optimizer=ps.SGD(1))
        assert len(table) == table.rows == rows
        start = table.pull()
        np.testing.assert_array_equal(table.pull([rows - 1, 0, 0]), start[[-1, 0, 0]])
        table.push(None, np.full_like(start, 2 * job.index))
        table.push([1, 1], ones(table, [1, 1]))
        job.step()
        start[1] -= 2
        np.testing.assert_allclose(table.pull(), start - 1, atol=1e-6)
        for key in (-1, rows):
            with pytest.raises(plait.ArgumentError, match=f"from 0 to {rows - 1}, not {key}"):
                table.pull([0, key])
        with pytest.raises(plait.ArgumentError, match="dense table keeps its rows"):
            table.evict(max_age=1)


@on_workers(servers=3)
def test_a_dense_table_beyond_the_memory_that_its_servers_share_is_refused_at_once(job):
    for pid in job.pids[:3]:  # So that a server that tried would fail, and spare the machine.
        most = status_bytes("VmSize", pid) + (512 << 20)
        resource.prlimit(pid, resource.RLIMIT_AS, (most, most))
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    host_bytes = 1024 * (int(sizes["MemTotal:"]) + int(sizes["SwapTotal:"]))
    for rows in (10**10, host_bytes * 3 // 2 // 4096):  # A third of the second would fit the host.
        with pytest.raises(plait.ArgumentError, match=r'"huge" needs \d+ bytes .* bytes of memory'):
            job.table("huge", dim=1024, rows=rows)
    assert len(job.table("huge", dim=1024, rows=1000)) == 1000


@on_workers(servers=2, workers=2)
def test_a_key_is_admitted_after_enough_pulls(job):
    table = counter(job, admit_after=4)
    keys = np.arange(100)
    for pulled, admitted in ((keys, 0), (keys[:50], 50), (keys, 100)):
        table.pull(np.tile(pulled, 3))  # Repeats count once, and each worker's pull counts.
        table.pull(keys, create=False)
        table.push(keys, ones(table, keys))
        job.step()
        assert len(table) == admitted
        job.barrier()
    assert table.pull(keys)[:, 0].tolist() == [-2] * 50 + [-1] * 50


@on_workers(servers=2)
def test_eviction_by_age_and_count_matches_a_model(job):
    table = counter(job, dim=1)
    random = np.random.default_rng(1)
    universe = spread(range(30_000))
    last, count, value = (np.zeros(len(universe), int) for _ in range(3))
    for step in range(24):
        chosen = random.choice(len(universe), 6000, replace=False)
        table.pull(universe[chosen])
        table.push(universe[chosen[::2]], ones(table, chosen[::2]))
        job.step()
        last[chosen] = step
        count[chosen] += 1
        value[chosen[::2]] -= 1
        if step % 4 == 3:
            rule = [{"max_age": 3}, {"min_count": 2}, {"max_age": 1, "min_count": 2}][step % 3]
            gone = (step - last >= rule.get("max_age", 99)) | (count < rule.get("min_count", 0))
            assert table.evict(**rule) == (gone & (count > 0)).sum() > 0
            count[gone] = value[gone] = 0
            assert len(table) == (count > 0).sum()
            np.testing.assert_array_equal(table.pull(universe, create=False)[:, 0], value)
    assert table.evict(max_age=0) == (count > 0).sum()
    with pytest.raises(plait.ArgumentError, match="needs max_age or min_count"):
        table.evict()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_full_table_says_so_and_goes_on_after_an_eviction(mode):
    def work(job):
        table = counter(job, name="items", dim=8, max_bytes=6400)
        table.pull(np.arange(100))
        with pytest.raises(plait.Error, match=r'"items" is full: max_bytes=6400.*not stored: 5\)'):
            table.pull(np.arange(105))
        table.push([0, 200], ones(table, [0, 200]))
        assert len(table) == 100
        with pytest.raises(plait.Error, match=r"is full.*not trained: 1\)"):  # noqa: PT012
            for _ in range(100):
                job.step()
        assert table.pull([0, 200], create=False)[:, 0].tolist() == [-1, 0]
        assert table.evict(min_count=3) == 100
        table.pull(np.arange(200, 300))

    run(work, mode=mode)


def test_a_push_that_was_lost_is_reported_by_the_close_at_the_latest():
    def work(job):
        counter(job, max_bytes=1).push([1], [[1, 1]])
        with pytest.raises(plait.Error, match="is full"):
            job.close()

    run(work, mode="async")


@on_workers()
def test_a_key_takes_at_most_48_bytes_beyond_its_floats_also_during_growth(job):
    server = job.pids[0]
    table = job.table("items", dim=4, optimizer=ps.RowwiseAdagrad())
    table.pull([0])
    reset_peak(server)
    start = status_bytes("VmRSS", server)
    for first in range(0, 2_400_000, 50_000):
        table.pull(np.arange(first, first + 50_000))
        keys = first + 50_000
        if keys >= 1_000_000:
            assert (status_bytes("VmHWM", server) - start) / keys - 5 * 4 <= 48
    table.evict(min_count=2)
    assert status_bytes("VmRSS", server) - start < 16 << 20


@on_workers(servers=2, mode="async")
def test_threads_share_a_table(job):
    table = counter(job)
    keys = np.arange(500)

    def train():
        for _ in range(50):
            table.pull(keys)
            table.push(keys, ones(table, keys))

    threads = [threading.Thread(target=train) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(ranks.HANG_TIMEOUT)
    assert (table.pull(keys) == -200).all()
