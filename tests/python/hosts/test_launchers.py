"""Jobs that torchrun, Open MPI and MPICH start on several hosts.

An MPI is looked for under the prefix in PLAIT_TEST_OPENMPI or PLAIT_TEST_MPICH, then where
`make bench` installs it, and then on the PATH.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import plait
from hosts.cluster import virtual_hosts
from hosts.mock_libraries import skip_without_pmix
from ranks import run_commands

REPOSITORY = Path(__file__).parents[3]
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")

# Each rank writes its results to a file, since launchers mix their ranks' output.
REPORT = """
import json, os, socket, sys
def report(rank, **facts):
    with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
        json.dump({"host": socket.gethostname(), **facts}, file)
"""

PLAIN = """
import numpy as np, plait
for _ in range(2):
    with plait.init() as context:
        total = np.array([context.world.rank + 1])
        context.world.all_reduce(total)
        local = [os.environ.get(name) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        report(context.world.rank, total=int(total[0]), local=local)
"""

MPI4PY = """
import numpy as np, plait
from mpi4py import MPI
comm = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)  # Not the launcher's order.
with plait.init(rank=comm.rank, size=comm.size, broadcast=comm.bcast) as context:
    assert context.world.rank == comm.size - 1 - MPI.COMM_WORLD.rank
    total = np.array([context.world.rank + 1])
    context.world.all_reduce(total)
    assert total[0] == comm.allreduce(comm.rank + 1)
    report(MPI.COMM_WORLD.rank, total=int(total[0]))
"""

TORCH = """
import plait, torch, torch.distributed as dist
dist.init_process_group("plait")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
again = torch.tensor([dist.get_rank() + 1])
plait.init().world.all_reduce(again)
assert again == total
report(dist.get_rank(), total=int(total))
dist.destroy_process_group()
"""

MPI_INIT = "assert mpi.MPI_Init(None, None) == 0\n"
MPI_FINALIZE = "assert mpi.MPI_Finalize() == 0\n"

# In a batch script mpirun starts its daemons with srun, so ranks on other hosts inherit these.
DAEMON_SLURM_VARIABLES = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 "
    "SLURM_STEP_NODELIST=host1"
)

CPP = """
#include <plait/context.h>
#include <unistd.h>
#include <cstdio>
#include <string>
#ifdef WITH_MPI
#include <mpi.h>
#endif

int main(int count, char** words) {
  plait::ContextOptions options;
#ifdef WITH_MPI
  MPI_Init(&count, &words);
  if (count > 2) options.broadcast = [](std::string text) {
    text.resize(1024);
    MPI_Bcast(text.data(), 1024, MPI_CHAR, 0, MPI_COMM_WORLD);
    return std::string(text.c_str());
  };
#endif
  const plait::Context context(options);
  int total = context.world().rank() + 1;
  context.world().all_reduce(plait::Array(&total, 1, plait::DataType::int32));
  char host[64];
  gethostname(host, sizeof(host));
  const std::string path = words[1] + ("/" + std::to_string(context.world().rank())) + ".json";
  std::fprintf(std::fopen(path.c_str(), "w"), R"({"host": "%s", "total": %d})", host, total);
#ifdef WITH_MPI
  MPI_Finalize();
#endif
  return count < 2;
}
"""


def script(folder, body):
    path = folder / "script.py"
    path.write_text(REPORT + textwrap.dedent(body))
    return [path, folder]


def run_all(commands, **variables):
    for _, output in run_commands(*commands, **variables):
        assert "Broken pipe" not in output


def check_reports(folder, sizes):
    placement = [f"host{index}" for index, size in enumerate(sizes) for _ in range(size)]
    paths = [folder / f"{rank}.json" for rank in range(len(placement))]
    reports = [json.loads(path.read_text()) for path in paths]
    assert [report["host"] for report in reports] == placement
    assert {report["total"] for report in reports} == {sum(range(len(placement) + 1))}
    for path in paths:
        path.unlink()
    return reports


def find_mpi(name):
    prefixes = [os.environ.get(f"PLAIT_TEST_{name.upper()}"), REPOSITORY / "build/bench" / name]
    found = [shutil.which(f"{prefix}/bin/mpirun") for prefix in prefixes if prefix]
    for path in filter(None, [*found, shutil.which(f"mpirun.{name}")]):
        return Path(path)
    install = f"micromamba create --prefix {prefixes[1]} --channel conda-forge {name}"
    pytest.skip(f"needs {name}; run `{install}`, or set PLAIT_TEST_{name.upper()} to its prefix")


def mpirun(name, hosts, sizes, folder, command, *, program="mpirun", flags=(), remote=""):
    """Runs `command` under MPI. The launcher starts its daemons through a mock of ssh.

    Only those daemons get the variables in `remote`.
    """
    if name == "openmpi" and len(sizes) > 1:
        skip_without_pmix()
    shell = folder / "remote-shell"
    cases = [f'{host.name}) exec {shlex.join(host.command([]))} sh -c "$*";;' for host in hosts]
    shell.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift\n'
        f"export TMPDIR=$(mktemp -d -p {shlex.quote(str(folder))}) {remote}\n"
        f"case $host in {' '.join(cases)} esac\n"
    )
    shell.chmod(0o755)
    slots = ",".join(f"{hosts[index].name}:{size}" for index, size in enumerate(sizes))
    if name == "mpich":
        options = ["-launcher", "rsh", "-launcher-exec", shell, "-hosts", slots]
    else:
        options = ["--allow-run-as-root", "--bind-to", "none", "--host", slots]
        options += ["--mca", "plm_rsh_agent", shell, "--mca", "plm_rsh_no_tree_spawn", "1"]
        if program == "mpirun":
            options += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
    launcher = find_mpi(name) if program == "mpirun" else find_mpi(name).with_name(program)
    if not launcher.exists():
        pytest.skip(f"{launcher} is missing")
    run_all([hosts[0].command([launcher, *options, *flags, "-n", sum(sizes), *command])])
    return check_reports(folder, sizes)


def compile_program(folder, compiler="c++", *flags):
    root = Path(plait._core.__file__).parent
    (folder / "main.cc").write_text(CPP)
    paths = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    command = [compiler, "-std=c++20", *flags, folder / "main.cc", *paths, "-lplait"]
    env = os.environ | {"OMPI_CXX": "c++", "MPICH_CXX": "c++"}
    subprocess.run([*command, "-o", folder / "main"], check=True, env=env, timeout=300)
    return folder / "main"


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("cpp"))


def torchrun(hosts, sizes, command, *, static):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(sizes)}"]
    commands = []
    for index, size in enumerate(sizes):
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=host0:29500", "--rdzv-id=job"]
        if static:
            rendezvous = [f"--node-rank={index}", "--master-addr=host0", "--master-port=29500"]
        words = [*launcher, f"--nproc-per-node={size}", *rendezvous, *command]
        commands.append(hosts[index].command(words))
    run_all(commands, OMP_NUM_THREADS="1")


@needs_torch
def test_torchrun_with_the_backend_and_with_plait_init(tmp_path):
    with virtual_hosts(2) as hosts:
        torchrun(hosts, [2, 2], script(tmp_path, TORCH), static=False)
    check_reports(tmp_path, [2, 2])


@needs_torch
def test_torchrun_with_cpp_on_ipv6(tmp_path, cpp_program):
    with virtual_hosts(2, ipv4=False, ipv6=True) as hosts:
        torchrun(hosts, [1, 2], ["--no-python", cpp_program, tmp_path], static=True)
    check_reports(tmp_path, [1, 2])


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_mpirun(name, tmp_path, cpp_program):
    with virtual_hosts(3) as hosts:
        mpirun(name, hosts, [1, 3, 2], tmp_path, [cpp_program, tmp_path])
        mpirun(name, hosts, [2], tmp_path, [cpp_program, tmp_path])
        mpirun(name, hosts, [2, 2], tmp_path, [sys.executable, *script(tmp_path, PLAIN)])


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_a_program_that_uses_mpi_itself(name, tmp_path):
    launcher = find_mpi(name)
    compiler = launcher.with_name(launcher.name.replace("mpirun", "mpicxx"))
    if not compiler.exists():
        pytest.skip(f"{compiler} is missing")
    libraries = f"-Wl,-rpath,{launcher.parents[1]}/lib"
    program = compile_program(tmp_path, compiler, "-DWITH_MPI", libraries)
    with virtual_hosts(2) as hosts:
        mpirun(name, hosts, [1, 1], tmp_path, [program, tmp_path])
        mpirun(name, hosts, [1, 1], tmp_path, [program, tmp_path, "through MPI_Bcast"])


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_a_communicator_of_mpi4py(name, tmp_path):
    variables = [f"MPI4PY_LIBMPI={find_mpi(name).parents[1]}/lib"]
    if (folder := REPOSITORY / "build/mpi4py").exists():
        variables.append(f"PYTHONPATH={folder}")
    elif not find_spec("mpi4py"):
        pytest.skip("mpi4py is not installed")
    command = ["env", *variables, sys.executable, *script(tmp_path, MPI4PY)]
    with virtual_hosts(2) as hosts:
        mpirun(name, hosts, [2, 1], tmp_path, command)


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_plait_run_translates_the_variables(name, tmp_path):
    command = [sys.executable, "-m", "plait", "run", *script(tmp_path, PLAIN)]
    with virtual_hosts(2) as hosts:
        reports = mpirun(name, hosts, [1, 2], tmp_path, command)
    assert [report["local"] for report in reports] == [["0", "1"], ["0", "2"], ["1", "2"]]


@needs_torch
def test_pytorch_under_mpirun(tmp_path):
    command = [sys.executable, "-m", "plait", "run", *script(tmp_path, TORCH)]
    with virtual_hosts(2) as hosts:
        mpirun("openmpi", hosts, [1, 1], tmp_path, command)


@pytest.mark.parametrize("sizes", [[2], [1, 2]], ids=str)
def test_mpich_with_a_port_in_place_of_a_socket(sizes, tmp_path):
    command = [sys.executable, *script(tmp_path, PLAIN)]
    with virtual_hosts(len(sizes)) as hosts:
        mpirun("mpich", hosts, sizes, tmp_path, command, flags=["-pmi-port"])


def test_a_launcher_that_sets_only_the_variables_of_pmix(tmp_path):
    command = [sys.executable, "-m", "plait", "run", *script(tmp_path, PLAIN)]
    libraries = f"{find_mpi('openmpi').parents[1]}/lib"
    with virtual_hosts(2) as hosts:
        reports = mpirun(
            "openmpi",
            hosts,
            [1, 2],
            tmp_path,
            ["env", f"LD_LIBRARY_PATH={libraries}", *command],
            program="prterun",
            remote=DAEMON_SLURM_VARIABLES,
        )
    assert [report["local"] for report in reports] == [["0", "1"], ["0", "2"], ["1", "2"]]


def test_open_mpi_in_a_batch_script(tmp_path, cpp_program):
    with virtual_hosts(2) as hosts:
        command = ["env", "PLAIT_SECRET=secret", cpp_program, tmp_path]
        mpirun("openmpi", hosts, [1, 1], tmp_path, command, remote=DAEMON_SLURM_VARIABLES)


@pytest.mark.parametrize(
    ("library", "steps", "flags"),
    [
        ("libmpi_abi.so.1", [MPI_INIT, PLAIN, MPI_FINALIZE], []),
        ("libmpich.so", [MPI_INIT, PLAIN, MPI_FINALIZE], []),
        ("libmpi.so.12", [PLAIN, MPI_INIT, MPI_FINALIZE], []),
        ("libmpi.so.12", [MPI_INIT, MPI_FINALIZE, PLAIN], []),
        ("libmpi.so.12", [PLAIN, MPI_INIT, MPI_FINALIZE], ["-pmi-port"]),
    ],
    ids=["libmpi_abi", "libmpich", "MPI afterwards", "MPI before", "MPI afterwards on a port"],
)
def test_mpich_and_plait_share_the_launcher(library, steps, flags, tmp_path):
    path = find_mpi("mpich").parents[1] / "lib" / library
    if not path.exists():
        pytest.skip(f"{path} is missing")
    body = f"import ctypes\nmpi = ctypes.CDLL({str(path)!r})\n{''.join(steps)}"
    command = [sys.executable, *script(tmp_path, body)]
    with virtual_hosts(2) as hosts:
        mpirun("mpich", hosts, [1, 1], tmp_path, command, flags=flags)
