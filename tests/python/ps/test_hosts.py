"""The parameter server on several hosts."""

import os
import signal
import socket
import sys

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP, cluster, virtual_hosts
from hosts.test_launchers import mpirun, script
from plait import ps

from .jobs import batch, counter, run, spread
from .test_roles import describe


def train(job):
    table = job.table("items", dim=70, optimizer=ps.RowwiseAdagrad(0.1))
    for step in range(3):
        keys, noise = batch((step, job.index), 70, 4000, 6000)
        upcoming = table.prefetch(spread(range(6000)))
        table.push(keys, table.pull(keys) + noise)
        job.step()
        rows = upcoming.wait()
    return rows.tobytes()


def test_training_across_hosts_has_the_bits_of_one_host(tmp_path):
    def main(_):
        with ps.init(layout="interleaved") as job:
            assert job.num_hosts == len(set(job.addresses)) == 3
            with socket.socket() as probe:
                probe.bind((job.addresses[plait.init().world.rank], 0))  # It is this host's.
            rows = None
            if job.is_worker:
                rows = train(job)
                job.save(tmp_path)
        with ps.init(layout="interleaved", servers=4, workers=1) as other:
            if other.is_worker:
                other.load(tmp_path)
                table = other.table("items", dim=70, optimizer=ps.RowwiseAdagrad())
                assert table.pull(spread(range(6000))).tobytes() == expected
        return describe(job), describe(other), rows

    expected = run(train, workers=3)[0]
    assert run(train, workers=3, variables=FORCED_TCP)[0] == expected
    with cluster([3, 1, 2]) as started:
        started.start(main)
        roles, other_roles, rows = zip(*started.results(), strict=True)
    assert roles == ("S0", "W0", "W1", "S1", "S2", "W2")
    assert other_roles == ("S0", "S1", "W0", "S2", "S3", "I0")
    assert set(rows) == {None, expected}


def test_a_server_that_is_killed_on_another_host_is_named():
    def main(_):
        job = ps.init(servers=2)
        with pytest.raises(plait.PeerError, match=r"rank 1 \(host host1") as raised:  # noqa: PT012
            if job.is_server:
                job.serve()
            table = counter(job)
            os.kill(job.pids[1], signal.SIGKILL)  # The hosts share their process ids.
            while True:
                table.pull(np.arange(100))
        return raised.value.ranks

    with cluster([1, 1, 1]) as started:
        started.start(main)
        assert started.results() == [[1], None, [1]]


UNDER_MPIRUN = """
import plait
with plait.ps.init(layout="interleaved") as job:
    assert (job.server_ranks, job.worker_ranks) == ([0, 2], [1, 3])
    if job.is_worker:
        table = job.table("t", dim=1, optimizer=plait.ps.SGD(1), init=plait.ps.Zeros())
        table.push(range(100), [[-4 - 12 * job.index]] * 100)
        job.step()
        assert (table.pull(range(100)) == 10).all()
report(plait.init().world.rank, total=10)
"""


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_under_mpirun(name, tmp_path):
    with virtual_hosts(2) as hosts:
        mpirun(name, hosts, [2, 2], tmp_path, [sys.executable, *script(tmp_path, UNDER_MPIRUN)])
