"""How Plait configures UCX and when it falls back to TCP, tested with a mock library."""

import ctypes
import re

import pytest

import plait
from hosts.cluster import FORCED_TCP, cluster
from hosts.mock_libraries import build_library
from ranks import Job, assert_usable

# The mock has a TCP and an RDMA lane, prints the settings that it gets, and fails in the call that
# MOCK_UCX_FAILS names, or else in ucp_worker_create.
UCX = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern "C" {
void ucp_get_version(unsigned* major, unsigned* minor, unsigned* release) {
  *major = 1, *minor = atoi(getenv("MOCK_UCX_MINOR")), *release = 0;
}
const char* ucp_get_version_string() { return "1.x"; }
const char* ucs_status_string(int) { return "Input/output error"; }
int ucp_config_read(const char*, const char*, void** config) { return *config = config, 0; }
int ucp_config_modify(void*, const char* name, const char* value) {
  return fprintf(stderr, "UCX got %s=%s\n", name, value) < 0;
}
int ucp_init_version(unsigned, unsigned, void*, void*, void** context) {
  const char* fails = getenv("MOCK_UCX_FAILS");
  return fails && strcmp(fails, "ucp_init") == 0 ? -3 : (*context = context, 0);
}
void ucp_context_print_info(void*, FILE* file) { fputs("# tcp/eth0\n# rc_verbs/mlx5_0:1\n", file); }
int ucp_worker_create() { return -3; }
"""
STUB_FUNCTIONS = """am_send_nbx cleanup config_release ep_close_nbx ep_create request_free
    worker_arm worker_destroy worker_get_efd worker_progress worker_query worker_release_address
    worker_set_am_recv_handler"""


@pytest.fixture(scope="module")
def ucx(tmp_path_factory):
    stubs = "".join(f"void ucp_{name}() {{}}\n" for name in STUB_FUNCTIONS.split())
    library = build_library(tmp_path_factory.mktemp("ucx") / "libucp.so.0", UCX + stubs + "}")

    def libraries():
        ctypes.CDLL(library)
        return plait._core.features()[1]

    with Job(1, MOCK_UCX_MINOR=13) as job:
        found = [name for name in job.fork(0, libraries).result() if name.startswith("UCX")]
    if not found:
        pytest.skip("this build has no UCX")
    assert found == ["UCX 1.x"], "an earlier test has loaded the real UCX into this process"
    return library


def join(library):
    ctypes.CDLL(library)
    try:
        for _ in range(2):
            with plait.init() as context:
                assert_usable(context.world)
    except plait.Error as error:
        return str(error)


@pytest.mark.parametrize(("minor", "prefix"), [(13, ""), (16, ""), (17, "TCP_"), (22, "TCP_")])
def test_tcp_settings_have_the_names_that_the_version_knows(ucx, minor, prefix):
    variables = FORCED_TCP | {"PLAIT_TRANSPORT": "ucx", "MOCK_UCX_MINOR": minor}
    with Job(2, **variables, UCX_TCP_KEEPCNT=9) as job:
        leader = job.fork(0, lambda: join(ucx))
        assert "UCX cannot make a worker" in leader.result()  # UCX was requested: no fallback.
        names = set(re.findall(r"UCX got (\w+)=", leader.output()))
    lane = {prefix + name for name in ("CONN_NB", "PUT_ENABLE", "KEEPIDLE", "KEEPINTVL")}
    assert names == {"KEEPALIVE_INTERVAL", *lane}


def test_with_tls_an_rdma_device_is_left_alone(ucx, tmp_path):
    (tmp_path / "infiniband/mlx5_0").mkdir(parents=True)
    with cluster([1, 1], MOCK_UCX_MINOR=17, PLAIT_TLS=1) as job:
        for rank, host in enumerate(job.hosts):
            host.configure("mount", "--bind", str(tmp_path), "/sys/class")
            job.fork(rank, lambda: join(ucx))
        assert job.results() == [None, None]
        assert [process.output() for process in job.processes] == ["", ""]


@pytest.mark.parametrize("failing", ["ucp_init", "ucp_worker_create"])
def test_an_rdma_device_that_cannot_be_used_means_tcp_and_one_warning(ucx, failing, tmp_path):
    (tmp_path / "infiniband/mlx5_0").mkdir(parents=True)
    with cluster([1, 1], MOCK_UCX_MINOR=17, MOCK_UCX_FAILS=failing) as job:
        for rank, host in enumerate(job.hosts):
            host.configure("mount", "--bind", str(tmp_path), "/sys/class")
            job.fork(rank, lambda: join(ucx))
        assert job.results() == [None, None]
        for process in job.processes:
            [warning] = re.findall("plait: warning: .*", process.output())
            assert re.search("RDMA.*Input/output error.*uses TCP", warning)
