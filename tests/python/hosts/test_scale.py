"""Jobs of 64 real processes start and reduce."""

import ctypes
import resource

import pytest

from hosts.cluster import FORCED_TCP, cluster
from ranks import Job, assert_usable, init, run


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["shared memory", "tcp"])
def test_64_ranks_start_and_reduce(variables):
    run(64, assert_usable, **variables)


def test_64_ranks_start_under_an_ordinary_users_limits():
    """RLIMIT_NOFILE also caps a user's SCM_RIGHTS descriptors in flight."""

    def main():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
        version, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version, no_capabilities) == 0
        with init() as context:
            assert_usable(context.world)

    with Job(64) as job:
        for rank in range(64):
            job.fork(rank, main)
        job.results()


def test_64_ranks_on_8_hosts():
    with cluster([8] * 8) as job:
        job.start(assert_usable)
        job.results()
