"""A real Slurm cluster on hosts that are network namespaces.

host0 runs munged and the controller, and is where commands are typed. The other hosts are nodes.
All state is in one folder. Each daemon runs in a PID namespace, so it and all that it has started
end with this process, even if that is killed.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from hosts.cluster import Hosts
from ranks import clean_environment

# Seconds after which a test counts as hung. Slurm takes a while to notice a lost node.
HANG_TIMEOUT = 180
# Slurm's daemons are in sbin, and `plait` is beside this Python.
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"

# The nodes claim CPUs that they lack, and no plugin binds or confines tasks. KillWait is longer
# than any test, so a job that ends after SIGTERM has ended by itself. The other times are short.
CONFIGURATION = """
ClusterName=plait
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/host0.pid
SlurmdPidFile={folder}/%n.pid
TmpFS={folder}/spool-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=600
SlurmdTimeout=15
MessageTimeout=5
NodeName=host[1-{nodes}] CPUs=64
PartitionName=normal Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE GraceTime=10
"""


def wait_until(condition, what):
    """Like `ranks.eventually`, for conditions that take a call to the controller."""
    deadline = time.monotonic() + HANG_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)


class Slurm:
    """Jobs run in `home`, which is also their HOME."""

    def __init__(self, hosts, folder):
        self.hosts = hosts
        self.nodes = {host.name: host for host in list(hosts)[1:]}
        self.home = folder / "home"
        self._folder = folder
        self._daemons = {}
        self._environment = clean_environment() | {
            "PATH": PATH,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "TMPDIR": str(folder),
            # Jobs have another HOME, but share this process's PyTorch adapter.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        }

    def start(self):
        folder = self._folder
        self.home.mkdir()
        folder.chmod(0o711)  # munged wants a socket that every user can reach.
        text = CONFIGURATION.format(folder=folder, nodes=len(self.nodes))
        (folder / "slurm.conf").write_text(text)
        # slurmd loads a cgroup plugin even if nothing uses it, and cgroup/v2 needs systemd.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.run("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        self._spawn("munged", self.hosts[0], "munged", "--foreground", f"--socket={socket}", *files)
        wait_until((folder / "munge.pid").exists, "munged to start")
        self._spawn("slurmctld", self.hosts[0], "slurmctld", "-D")
        wait_until(lambda: "is UP" in self.run("scontrol", "ping", check=False), "the controller")
        for name, node in self.nodes.items():
            (folder / f"spool-{name}").mkdir()
            node.configure("mount", "-t", "tmpfs", "none", "/dev/shm")
            self._spawn(name, node, "slurmd", "-D")
        wait_until(lambda: self.run("sinfo", "-h", "--format=%T") == "idle\n", "idle nodes")

    def _spawn(self, name, host, *command):
        # The shell is the namespace's first process. It ends when its stdin closes.
        namespace = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@" & cat', "sh"]
        with (self._folder / f"{name}.log").open("w") as log:
            self._daemons[name] = subprocess.Popen(
                host.command([*namespace, *command]),
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self):
        for daemon in self._daemons.values():
            daemon.stdin.close()
            daemon.wait(HANG_TIMEOUT)

    def logs(self):
        """What the daemons and the jobs have written."""
        paths = [*sorted(self._folder.glob("*.log")), *sorted(self.home.glob("*.out"))]
        return "".join(f"--- {path.name}\n{path.read_text()}" for path in paths)

    def run(self, *command, check=True, **variables):
        """Runs a command on host0, and returns its output."""
        done = subprocess.run(
            self.hosts[0].command(["env", f"--chdir={self.home}", *command]),
            env=self._environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=HANG_TIMEOUT,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submit(self, script, *options, **variables):
        """Returns the job's id. The options override the script's #SBATCH lines."""
        (self.home / "job.sh").write_text(script)
        command = ["sbatch", "--parsable", *options, "job.sh"]
        return self.run(*command, HOME=str(self.home), **variables).strip()

    def query(self, job, field):
        """A field of squeue's --Format, for a job or for each task of an array."""
        options = ["--noheader", "--array", "--states=all", "--sort=i", f"--jobs={job}"]
        return self.run("squeue", *options, f"--Format={field}").split()

    def wait(self, job):
        """Returns the final state of a job or of an array's tasks, once no process is left."""
        active = {"PENDING", "RUNNING", "COMPLETING", "REQUEUED"}
        wait_until(lambda: not active & set(self.query(job, "State")), f"job {job} to end")
        wait_until(lambda: not self.job_processes(), "the nodes to have no process of a job")
        return self.query(job, "State")

    def output(self, job):
        """What a job, or the task JOB_INDEX of an array, has written so far."""
        path = self.home / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def job_processes(self):
        """The command lines of the nodes' processes, except slurmd and what holds namespaces."""
        networks = {Path(f"/proc/{node.pid}/ns/net").readlink() for node in self.nodes.values()}
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "ns/net").readlink() in networks:
                    found.append((process / "cmdline").read_text().replace("\0", " "))
        return [line for line in found if line != "cat " and not line.endswith("slurmd -D ")]

    def power_off(self, name):
        """The node vanishes: no packet tells the others that its processes have ended."""
        self.hosts.cut(self.nodes[name])
        self._daemons[name].stdin.close()


@contextmanager
def private_slurm(nodes):
    """Prints all logs at the end, which pytest shows if the test has failed."""
    # Not in pytest's folder: munged refuses a private one, and a socket's path must be short.
    with TemporaryDirectory(prefix="plait-slurm-") as folder, Hosts(nodes + 1) as hosts:
        slurm = Slurm(hosts, Path(folder))
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.stop()
            print(slurm.logs())
