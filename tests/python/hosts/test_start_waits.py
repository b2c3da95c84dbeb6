"""Each wait of plait.init(), for rank 0 or for the launcher, is bounded and visible.

It has a deadline and a warning, shows in `plait status`, and ends on Ctrl-C.
"""

import ctypes
import os
import signal
import socket
from contextlib import ExitStack

import pytest

import plait
from blocking_calls import waits_of
from hosts.cluster import ClusterJob, virtual_hosts
from hosts.mock_libraries import build_library, skip_without_pmix
from ranks import Job, Latch, eventually

# A launcher's library that waits for ever in the call that MOCK_PMIX_HANGS names.
PMIX = r"""
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int call(const char* name) {
  while (strcmp(name, getenv("MOCK_PMIX_HANGS")) == 0) pause();
  return 0;
}
#define CALL(name) extern "C" int name() { return call(#name); }
CALL(PMIx_Init) CALL(PMIx_Commit) CALL(PMIx_Fence) CALL(PMIx_Get) CALL(PMIx_Finalize)
"""

PMI = {"PMI_RANK": 1, "PMI_SIZE": 2}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": "job"}
TORCH = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 29500}
LEADER = {**TORCH, "PLAIT_SECRET": "secret"}

# Rank 1's variables, and a text that it must print. Port 29500 on its host never answers.
WAITS = {
    "PLAIT_LEADER": ({**LEADER, "PLAIT_LEADER": "host0:29400"}, "10.77.0.1:29400"),
    "a name": ({**LEADER, "PLAIT_LEADER": "host9:29400"}, 'looking up the host name "host9"'),
    "PLAIT_FILE": ({**TORCH, "PLAIT_FILE": "absent"}, "has not written"),
    "MASTER_ADDR": ({**TORCH, "MASTER_ADDR": "host0"}, "MASTER_ADDR must name"),
    "the store": (
        {**TORCH, "MASTER_ADDR": "host1", "TORCHELASTIC_USE_AGENT_STORE": True},
        "torchrun's store",
    ),
    "PMI_FD": ({**PMI, "PMI_FD": 100}, "PMI_FD=100"),
    "PMI_PORT": ({"PMI_PORT": "host1:29500", "PMI_ID": 1}, "PMI_PORT=host1:29500"),
    "PMIx_Init": (
        {"PMIX_RANK": 1, "PMIX_NAMESPACE": "job", "MOCK_PMIX_HANGS": "PMIx_Init"},
        "PMIx server",
    ),
    "PMIx_Fence": ({**OPEN_MPI, "MOCK_PMIX_HANGS": "PMIx_Fence"}, "PMIx barrier"),
}


@pytest.fixture(scope="module")
def pmix(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("pmix") / "libpmix.so.2", PMIX)


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    """host1 asks its own port 53 for the names that it does not know."""
    folder = tmp_path_factory.mktemp("etc")
    files = {"nsswitch.conf": "hosts: files dns\n", "resolv.conf": "nameserver 127.0.0.1\n"}
    with virtual_hosts(2) as hosts:
        for name, text in files.items():
            (folder / name).write_text(text)
            hosts[1].configure("mount", "--bind", str(folder / name), f"/etc/{name}")
        yield hosts


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_in_init_is_bounded_and_visible(name, two_hosts, pmix, tmp_path):
    variables, detail = WAITS[name]
    if name.startswith("PMIx"):
        skip_without_pmix()

    def main():
        os.chdir(tmp_path)
        ctypes.CDLL(pmix)
        with ExitStack() as stack:
            stack.enter_context(socket.create_server(("", 29500)))
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 53))
            own, _ = map(stack.enter_context, socket.socketpair())
            os.dup2(own.fileno(), 100)
            with pytest.raises(KeyboardInterrupt):
                plait.init()
            with pytest.raises(plait.TimeoutError) as raised:
                plait.init(timeout=0.1)
        return str(raised.value)

    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "PLAIT_LEADER", "PLAIT_SECRET"])
    with ClusterJob(two_hosts, [0, 1], **unset | variables, PLAIT_WARN_AFTER=0.1) as job:
        rank = job.fork(1, main)
        eventually(lambda: rank.ended() or "warning" in rank.output(), "the warning")
        assert "starting the job: rank 1 waited" in rank.output()
        waits = job.fork(1, lambda: waits_of(rank)).result()  # From its host.
        assert [wait["subject"] for wait in waits] == ["starting the job"]
        rank.send(signal.SIGINT)
        assert "cannot start the job: rank 1 waited 0.1 s" in rank.result()
        assert detail in rank.output() + rank.result()


def test_a_broadcast_function_is_shown_and_warned_of():
    def main():
        with pytest.raises(KeyboardInterrupt):
            plait.init(broadcast=lambda _: Latch().wait())

    with Job(2, PLAIT_WARN_AFTER=0.01) as job:
        rank = job.fork(1, main)
        eventually(lambda: "in the broadcast function for rank 0" in rank.output(), "the warning")
        [wait] = waits_of(rank)
        assert (wait["call"], wait["missing"]) == ("the broadcast function", [0])
        rank.send(signal.SIGINT)
        rank.result()
