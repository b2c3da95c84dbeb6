"""How `plait run` divides cores and threads among ranks."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.launch._cores import read_nodes, share_cores, threads_per_rank


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture
def two_sockets(tmp_path):
    """Eight cores of two threads; even cores are on node 0 and odd ones on node 1."""
    files = {
        f"cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
        for cpu in range(16)
    }
    files |= {f"node/node{n}/cpulist": ",".join(map(str, range(n, 16, 2))) for n in (0, 1)}
    write_tree(tmp_path / "sys/devices/system", files | {"node/node2/cpulist": ""})
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "ranks", "expected"),
    [
        (range(16), 1, [set(range(16))]),
        (range(16), 2, [set(range(0, 16, 2)), set(range(1, 16, 2))]),
        (range(16), 3, [{0, 8, 2, 10}, {4, 12, 6, 14}, set(range(1, 16, 2))]),
        (range(16), 9, None),
        ([0, 2, 8], 2, [{0, 8}, {2}]),
        ([0, 8], 2, None),
    ],
)
def test_binding_follows_siblings_and_nodes(two_sockets, allowed, ranks, expected):
    shares = share_cores(read_nodes(allowed, two_sockets), ranks)
    assert (shares and [set().union(*share) for share in shares]) == expected


def test_ranges_and_hidden_topology(tmp_path):
    write_tree(tmp_path, {"sys/devices/system/cpu/cpu0/topology/thread_siblings_list": "0-1"})
    assert read_nodes(range(4), tmp_path) == [[{0, 1}, {2}, {3}]]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_every_rank_gets_cores_of_its_own(sizes, data):
    nodes = [[frozenset({100 * n + i}) for i in range(size)] for n, size in enumerate(sizes)]
    ranks = data.draw(st.integers(1, sum(sizes)))
    shares = share_cores(nodes, ranks)
    assert len(shares) == ranks
    assert all(shares)
    given_out = [core for share in shares for core in share]
    assert given_out == [core for node in nodes for core in node if core in given_out]
    if ranks >= len(nodes):
        assert all(len({min(core) // 100 for core in share}) == 1 for share in shares)


def test_the_quota_comes_from_the_native_library_without_numpy():
    """tests/cpp/base/cores_test.cc covers the parsing."""
    code = """if True:
        import sys
        from plait.launch._cores import read_quota
        quota = read_quota()
        assert quota is None or quota > 0
        assert quota == sys.modules["plait._core"].cpu_quota()
        assert "numpy" not in sys.modules
        sys.modules["plait._core"] = None
        assert read_quota() is None
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "expected"),
    [(8, None, 2, 8), (0, None, 5, 1), (32, 5.0, 2, 2), (32, 0.5, 2, 1), (2, 64.0, 2, 2)],
)
def test_threads(cores, quota, ranks, expected):
    assert threads_per_rank(cores, quota, ranks) == expected
