"""`plait run` without -n: turns the variables of mpirun or srun into those that PyTorch reads."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from plait.launch._plan import resolve_command
from plait.launch._reaper_main import start_status

# Any of these shows a launcher. Those that set only the last two give the size on request.
_LAUNCHER_VARIABLES = (
    *("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"),
    *("PMI_PORT", "PMIX_RANK"),
)


def under_launcher() -> bool:
    return any(map(os.environ.get, _LAUNCHER_VARIABLES))


def exec_rank(command: Sequence[str], extra: Mapping[str, str]) -> int:
    """Replaces this process with `command`. Returns an exit status only if that fails."""
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **extra}
    try:
        words = resolve_command(command, env.get("PATH"))
        if not (env.get("RANK") and env.get("WORLD_SIZE")):
            # A separate process, whose exit closes its connection to mpirun or srun.
            helper = [sys.executable, "-m", "plait.launch._rendezvous"]
            finished = subprocess.run(
                helper, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, close_fds=False
            )
            if finished.returncode != 0:
                return 1
            env |= json.loads(finished.stdout.splitlines()[-1])
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(words[0], words, env)
    except OSError as error:
        print(f"plait run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return start_status(error)
