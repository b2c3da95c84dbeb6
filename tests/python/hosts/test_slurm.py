"""Jobs under an imitation of Slurm: the variables of srun, and its PMI server.

tests/slurm uses a real Slurm, but `make test` does not run it.
"""

import ctypes
import os
import select
import socket
from contextlib import contextmanager

import numpy as np
import pytest

import plait
from hosts.cluster import cluster
from hosts.mock_libraries import build_library
from ranks import Job, Process, assert_usable, eventually

PMI_INIT = b"cmd=init pmi_version=%d pmi_subversion=1\n"


def srun_variables(tasks, nodes):
    return {
        **dict.fromkeys(["RANK", "WORLD_SIZE", "PLAIT_JOB", "PLAIT_LEADER"]),
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 0,
        "SLURM_NTASKS": tasks,
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_NODELIST": f"host[0-{nodes - 1}]" if nodes > 1 else "host0",
    }


def rank_and_size():
    try:
        with plait.init() as context:
            assert_usable(context.world)
            return context.world.rank, context.world.size
    except plait.Error as error:
        return str(error)


@pytest.mark.parametrize("sizes", [[3], [2, 1]], ids=str)
def test_the_variables_of_srun(sizes):
    secret = {"PLAIT_SECRET": None} if len(sizes) == 1 else {}
    with cluster(sizes, **srun_variables(3, len(sizes)), **secret) as job:
        for rank in range(3):
            job.fork(rank, rank_and_size, SLURM_PROCID=rank)
        assert job.results() == [(0, 3), (1, 3), (2, 3)]


def test_under_srun_without_pmi_the_error_asks_for_a_secret():
    with Job(2, **srun_variables(2, 2), SLURM_PROCID=1) as job:
        assert "PLAIT_SECRET alone will do" in job.fork(1, rank_and_size).result()


def test_a_batch_script_is_one_process():
    variables = srun_variables(4, 2) | {"SLURM_STEP_NUM_TASKS": None, "SLURM_PROCID": 0}
    with Job(1, **variables) as job:
        assert job.fork(0, rank_and_size).result() == (0, 1)


def test_a_batch_script_may_export_world_size_alone():
    with Job(2, **srun_variables(2, 1) | {"WORLD_SIZE": 2}) as job:
        for rank in range(2):
            job.fork(rank, rank_and_size, SLURM_PROCID=rank)
        assert job.results() == [(0, 2), (1, 2)]


@pytest.mark.parametrize("style", ["srun", "RANK from srun", "no srun", "PLAIT_LEADER"])
def test_two_jobs_with_one_port_stay_apart(style):
    def start(job, number, rank):
        def main():
            with plait.init() as context:
                total = np.array([number])
                context.world.all_reduce(total)
                return int(total[0])

        variables = {"SLURM_JOB_ID": number, "SLURM_PROCID": rank}
        if style in ("RANK from srun", "no srun"):
            variables |= {"RANK": rank, "WORLD_SIZE": 2}
        if style == "no srun":
            variables |= {"SLURM_STEP_NUM_TASKS": None, "SLURM_STEP_ID": None}
        if style == "PLAIT_LEADER":
            variables |= {"PLAIT_LEADER": "host0:29400"}
        return job.fork(rank, main, **variables)

    master = {"MASTER_ADDR": "localhost", "MASTER_PORT": 29500, "PLAIT_WARN_AFTER": 0.2}
    with cluster([2], **srun_variables(2, 1), **master) as job:
        unrelated = [start(job, 1, 0), start(job, 100, 1)]
        eventually(
            lambda: all(each.ended() or "waited" in each.output() for each in unrelated),
            "both to look for their peers",
        )
        assert not any(each.ended() for each in unrelated)
        start(job, 1, 1).result()
        start(job, 100, 0)
        assert job.results() == [2, 200, 2, 200]


def test_the_tasks_of_several_steps_may_form_one_job():
    master = {"MASTER_ADDR": "localhost", "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    with Job(2, **srun_variables(1, 1) | master, SLURM_PROCID=0) as job:
        for rank in range(2):
            job.fork(rank, rank_and_size, RANK=rank, SLURM_STEP_ID=rank)
        assert job.results() == [(0, 2), (1, 2)]


def serve_pmi(tasks):
    """Like Slurm's, it takes a task's first line as its init, and ignores unknown requests."""
    versions, values, at_barrier = {}, {}, []
    while True:
        for task in select.select(tasks, [], [])[0]:
            words = dict(word.split("=", 1) for word in task.recv(4096).decode().split())
            if task not in versions:
                versions[task] = words["pmi_version"]
                task.send(b"cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n")
            elif versions[task] != "1":
                continue
            elif words["cmd"] == "get_my_kvsname":
                task.send(b"cmd=my_kvsname rc=0 kvsname=7.0\n")
            elif words["cmd"] == "put":
                values[words["key"]] = words["value"]
                task.send(b"cmd=put_result rc=0\n")
            elif words["cmd"] == "get":
                task.send(f"cmd=get_result rc=0 value={values[words['key']]}\n".encode())
            elif words["cmd"] == "barrier_in":
                at_barrier.append(task)
                if len(at_barrier) == len(tasks):
                    while at_barrier:
                        at_barrier.pop().send(b"cmd=barrier_out rc=0\n")
            elif words["cmd"] == "finalize":
                task.send(b"cmd=finalize_ack rc=0\n")
                task.shutdown(socket.SHUT_RDWR)
                return


@contextmanager
def pmi_server(size):
    """Yields each task's end of its connection."""
    pairs = [socket.socketpair() for _ in range(size)]
    server = Process(lambda: serve_pmi([pair[0] for pair in pairs]), {}, "the PMI server")
    try:
        yield [pair[1] for pair in pairs]
    finally:
        server.close()
        for pair in pairs:
            for end in pair:
                end.close()


def fork_task(job, rank, pmi_socket, before=lambda _: None):
    def main():
        before(pmi_socket)
        return rank_and_size()

    pmi = {"PMI_FD": pmi_socket.fileno(), "PMI_RANK": rank, "PMI_SIZE": job.size}
    return job.fork(rank, main, **pmi, SLURM_PROCID=rank, PLAIT_SECRET=None)


def init_pmi(pmi_socket, version=1):
    pmi_socket.send(PMI_INIT % version)
    assert b"response_to_init" in pmi_socket.recv(4096)


@pytest.mark.parametrize("mpi", ["none", "shared", "static"])
def test_srun_with_pmi2_after_mpi_init(mpi, tmp_path):
    if mpi == "shared":
        source = 'extern "C" int MPI_Initialized(int* flag) { *flag = 1; return 0; }'
        library = build_library(tmp_path / "libmpich.so.12", source)

    def mpi_init(pmi_socket):
        if mpi == "shared":
            ctypes.CDLL(library)
        if mpi != "none":
            init_pmi(pmi_socket)

    with cluster([1, 1], **srun_variables(2, 2)) as job, pmi_server(2) as sockets:
        for rank, pmi_socket in enumerate(sockets):
            fork_task(job, rank, pmi_socket, mpi_init)
        assert job.results() == [(0, 2), (1, 2)]


def finalize_pmi(pmi_socket):
    init_pmi(pmi_socket)
    pmi_socket.send(b"cmd=finalize\n")
    while pmi_socket.recv(4096):
        pass


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (lambda pmi_socket: init_pmi(pmi_socket, 2), "PMI-2"),
        (finalize_pmi, "closed the connection"),
    ],
    ids=["another protocol", "finalized"],
)
def test_a_pmi_session_that_cannot_be_shared_is_an_error_with_advice(before, cause):
    with Job(2, **srun_variables(2, 2)) as job, pmi_server(1) as sockets:
        error = fork_task(job, 1, sockets[0], before).result()
    assert cause in error
    assert "PLAIT_SECRET" in error


def test_a_pmi_launcher_that_does_not_say_where_the_ranks_are():
    no_launcher = dict.fromkeys(["RANK", "WORLD_SIZE", "PLAIT_LEADER"])
    with cluster([1, 2], **no_launcher) as job, pmi_server(3) as sockets:
        for rank, pmi_socket in enumerate(sockets):
            fork_task(job, rank, pmi_socket)
        assert job.results() == [(0, 3), (1, 3), (2, 3)]
