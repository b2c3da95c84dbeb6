"""The manual's scripts for jobs of a fixed size, on two nodes of a real Slurm."""

import json
import re

import pytest
from private_slurm import PATH, private_slurm, wait_until

import plait
from hosts.mock_libraries import skip_without_pmix
from hosts.test_launchers import MPI_FINALIZE, MPI_INIT, find_mpi
from manual import code_block

SRUN = code_block("slurm.md", "openssl rand")
MPIRUN = code_block("slurm.md", "mpirun plait run")
ARRAY = code_block("slurm.md", "--seed")
STATUS = code_block("slurm.md", "plait status")
SMALL = ("--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2")
IN_BLOCKS = ["host1", "host1", "host2", "host2"]

# Each rank reports in a file of its own, since launchers mix their ranks' output.
PRELUDE = """
import json, os, signal, socket, sys, time
import numpy as np, plait

def report(rank, **facts):
    facts |= {name: os.environ.get(name) for name in ("LOCAL_RANK", "OMP_NUM_THREADS")}
    with open(f"{rank}.json", "w") as file:
        json.dump({"host": socket.gethostname(), **facts}, file)
"""

PLAIN = """
with plait.init() as context:
    total = np.array([context.world.rank + 1])
    context.world.all_reduce(total)
    report(context.world.rank, total=int(total[0]))
"""

TORCH = """
import torch, torch.distributed as dist
dist.init_process_group("plait")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
report(dist.get_rank(), total=int(total))
dist.destroy_process_group()
"""

# Rank 3 never makes the call that the others wait in.
STUCK = """
world = plait.init().world
world.barrier()
report(world.rank)
signal.pause() if world.rank == 3 else world.all_reduce(np.zeros(1))
"""
CRASH = "signal.raise_signal(signal.SIGKILL)"


@pytest.fixture
def slurm():
    with private_slurm(nodes=2) as cluster:
        yield cluster


def submit(slurm, script, program, *options, **variables):
    (slurm.home / "train.py").write_text(PRELUDE + program)
    return slurm.submit(script, *options, **variables)


def with_steps(*lines):
    """A script of these lines, for launches that the manual gives only in words."""
    return "\n".join(["#!/bin/bash", "set -e", *lines, ""])


def check_reports(slurm, hosts):
    """Returns what each rank has reported, once it is known to be from the right host and job."""
    reports = [json.loads((slurm.home / f"{rank}.json").read_text()) for rank in range(len(hosts))]
    assert [report["host"] for report in reports] == hosts
    assert {report["total"] for report in reports} == {sum(range(len(hosts) + 1))}
    return reports


def start_stuck_job(slurm):
    job = submit(slurm, SRUN, STUCK, *SMALL)
    wait_until(lambda: len(list(slurm.home.glob("?.json"))) == 4, "the ranks to start")
    return job


def test_pytorch_under_srun(slurm):
    plait.torch.build_adapter()
    job = submit(slurm, SRUN, TORCH, *SMALL)
    assert slurm.wait(job) == ["COMPLETED"]
    reports = check_reports(slurm, IN_BLOCKS)
    assert [report["LOCAL_RANK"] for report in reports] == ["0", "1", "0", "1"]
    assert {report["OMP_NUM_THREADS"] for report in reports} == {"2"}
    assert slurm.output(job) == ""


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("PLAIT_SECRET=secret srun python train.py", IN_BLOCKS),
        ("srun --mpi=pmi2 python train.py", IN_BLOCKS),
        ("srun --mpi=pmi2 plait run train.py", IN_BLOCKS),
        ("srun --mpi=pmix python train.py", IN_BLOCKS),
        ("srun --mpi=pmix plait run train.py", IN_BLOCKS),
        ("srun --nodes=1 --ntasks=2 --nodelist=host2 python train.py", ["host2"] * 2),
        ("python train.py", ["host1"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_launches(slurm, line, hosts):
    if "pmix" in line:
        skip_without_pmix()
    job = submit(slurm, with_steps(line), PLAIN, *SMALL)
    assert slurm.wait(job) == ["COMPLETED"]
    check_reports(slurm, hosts)
    assert slurm.output(job) == ""


def test_without_a_secret_or_pmi_the_error_asks_for_a_secret(slurm):
    job = submit(slurm, with_steps("srun plait run train.py"), PLAIN, *SMALL)
    assert slurm.wait(job) == ["FAILED"]
    assert slurm.output(job).count("under srun, PLAIT_SECRET alone will do") == 4


def test_a_cyclic_distribution(slurm):
    job = submit(slurm, SRUN, PLAIN, *SMALL, "--distribution=cyclic")
    assert slurm.wait(job) == ["COMPLETED"]
    reports = check_reports(slurm, ["host1", "host2"] * 2)
    assert [report["LOCAL_RANK"] for report in reports] == ["0", "0", "1", "1"]


def test_a_task_0_that_is_not_on_the_first_node_says_so(slurm):
    placement = "--distribution=arbitrary --nodelist=host2,host1,host1,host2 --ntasks=4"
    line = f"srun {placement} --kill-on-bad-exit python train.py"
    job = submit(slurm, with_steps(line), PLAIN, *SMALL, PLAIT_SECRET="secret")
    assert slurm.wait(job) == ["FAILED"]
    assert "rank 0 is not on the Slurm step's first node, host1" in slurm.output(job)


def test_plait_leader_finds_a_task_0_that_is_not_on_the_first_node(slurm):
    hosts = ["host2", "host1", "host1", "host2"]
    line = f"srun --distribution=arbitrary --nodelist={','.join(hosts)} --ntasks=4 python train.py"
    variables = {"PLAIT_SECRET": "secret", "PLAIT_LEADER": "host2:29400"}
    job = submit(slurm, with_steps(line), PLAIN, *SMALL, **variables)
    assert slurm.wait(job) == ["COMPLETED"]
    check_reports(slurm, hosts)


def test_steps_one_after_another_and_side_by_side(slurm):
    # Each side waits until the other has formed its job.
    program = """
with plait.init() as context:
    open(f"started-{sys.argv[1]}", "w").close()
    while not os.path.exists(f"started-{sys.argv[2]}"):
        time.sleep(0.01)
    total = np.array([int(sys.argv[1])])
    context.world.all_reduce(total)
    print(total)
"""
    step = "srun --overlap plait run train.py"
    script = with_steps(f"{step} 1 1", f"{step} 10 100 &", f"{step} 100 10", "wait $!")
    job = submit(slurm, script, program, *SMALL, PLAIT_SECRET="secret")
    assert slurm.wait(job) == ["COMPLETED"]
    assert sorted(slurm.output(job).split()) == sorted(["[4]", "[40]", "[400]"] * 4)


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_mpirun_in_a_batch_script(slurm, name, tmp_path):
    if name == "openmpi":
        skip_without_pmix()
    # As an environment module would. The launcher may have another name, such as mpirun.mpich.
    wrapper = tmp_path / "mpirun"
    wrapper.write_text(f'#!/bin/sh\nexec {find_mpi(name)} "$@"\n')
    wrapper.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{PATH}"}
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    job = submit(slurm, MPIRUN, PLAIN, "--nodes=2", "--ntasks-per-node=2", **variables)
    assert slurm.wait(job) == ["COMPLETED"]
    reports = check_reports(slurm, IN_BLOCKS)
    assert [report["LOCAL_RANK"] for report in reports] == ["0", "1", "0", "1"]
    assert slurm.output(job) == ""


@pytest.mark.parametrize(("name", "plugin"), [("openmpi", "pmix"), ("mpich", "pmi2")])
def test_a_program_that_uses_mpi_itself_under_srun(slurm, name, plugin):
    if plugin == "pmix":
        skip_without_pmix()
    library = find_mpi(name).parents[1] / "lib/libmpi.so"
    if not library.exists():
        pytest.skip(f"{library} is missing")
    load = f"import ctypes\nmpi = ctypes.CDLL({str(library)!r}, ctypes.RTLD_GLOBAL)\n"
    script = with_steps(f"srun --mpi={plugin} --kill-on-bad-exit python train.py")
    # Both MPIs prefer UCX, which does not always connect between these hosts.
    over_tcp = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "OMPI_MCA_pml": "ob1"}
    job = submit(slurm, script, load + MPI_INIT + PLAIN + MPI_FINALIZE, *SMALL, **over_tcp)
    assert slurm.wait(job) == ["COMPLETED"]
    check_reports(slurm, IN_BLOCKS)


def test_the_tasks_of_an_array_stay_apart_on_one_node(slurm):
    # No job starts before all ranks of all jobs run.
    program = """
open(f"started-{os.getpid()}", "w").close()
while sum(name.startswith("started") for name in os.listdir()) < 6:
    time.sleep(0.01)
with plait.init() as context:
    total = np.array([int(sys.argv[2])])
    context.world.all_reduce(total)
    print(total)
"""
    options = ["--array=1,10,100", "--ntasks=2", "--nodelist=host1"]
    job = submit(slurm, ARRAY, program, *options, MASTER_ADDR="localhost", MASTER_PORT="29500")
    assert slurm.wait(job) == ["COMPLETED"] * 3
    for seed in (1, 10, 100):
        assert slurm.output(f"{job}_{seed}").split() == [f"[{2 * seed}]"] * 2


def test_scancel_ends_all_ranks(slurm):
    job = start_stuck_job(slurm)
    assert sum("train.py" in line and "srun" not in line for line in slurm.job_processes()) == 4
    slurm.run("scancel", job)
    assert slurm.wait(job) == ["CANCELLED"]
    assert f"JOB {job} ON host1 CANCELLED" in slurm.output(job)
    # A rank may see another end before its own signal arrives.
    assert set(re.findall(r"(?m)^[\w.]+Error", slurm.output(job))) <= {"plait.PeerError"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [(CRASH, "host2: task 3: Killed"), ("world.all_reduce(np.zeros(2))", "MismatchError")],
    ids=["crash", "mismatch"],
)
def test_a_fault_fails_the_job_and_is_named(slurm, fault, message):
    job = submit(slurm, SRUN, STUCK.replace("signal.pause()", fault), *SMALL)
    assert slurm.wait(job) == ["FAILED"]
    assert message in slurm.output(job)


def test_without_kill_on_bad_exit_the_others_name_a_crashed_task_and_end(slurm):
    program = STUCK.replace("signal.pause()", CRASH)
    script = with_steps("srun plait run train.py")
    job = submit(slurm, script, program, *SMALL, PLAIT_SECRET="secret")
    assert slurm.wait(job) == ["FAILED"]
    assert len(re.findall(r"PeerError.*rank 3 \(host host2, pid \d+\)", slurm.output(job))) == 3


def test_plait_status_shows_the_ranks_of_both_nodes(slurm):
    job = start_stuck_job(slurm)
    assert "2 of 4 ranks are on this host" in slurm.run("sh", "-c", STATUS, JOB=job)

    def ranks_that_wait_for_rank_3():
        [status] = json.loads(slurm.run("sh", "-c", f"{STATUS.strip()} --json", JOB=job))["jobs"]
        assert [rank["host"] for rank in status["ranks"]] == IN_BLOCKS
        return [rank["rank"] for rank in status["ranks"] if rank["waits"]]

    wait_until(lambda: ranks_that_wait_for_rank_3() == [0, 1, 2], "three ranks to wait")
