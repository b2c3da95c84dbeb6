"""A normal exit of the interpreter is clean. Forked ranks skip it, so these start new ones."""

import subprocess
import sys

import pytest

from ranks import HANG_TIMEOUT, Job

PRELUDE = """
import os, sys, threading, time
import numpy as np
import plait

ctx = plait.init()
world = ctx.world
x = ctx.empty(1 << 18, "float32")
x[:] = 1
"""

ENDINGS = {
    "no close": "pair = world.subgroup([1, 0]); work = pair.all_reduce(x, async_op=True)",
    "closed twice": "world.barrier(); ctx.close(); world.close(); ctx.close()",
    "work in flight": """
if world.rank == 0:
    world.recv(x, 1, async_op=True).then(lambda error: x.sum())
    for _ in range(5):
        world.all_reduce(np.ones(1 << 18), async_op=True)
else:
    for _ in range(5):
        y = np.ones(1 << 18)
        world.all_reduce(y)
        assert (y == 2).all()
""",
    "daemon threads": """
alone = world.subgroup([world.rank])
def repeat():
    while True:
        alone.all_reduce(np.ones(3), async_op=True).wait()
threading.Thread(target=repeat, daemon=True).start()
threading.Thread(target=alone.recv, args=(x, 0), daemon=True).start()
while alone.sequence_number < 100:
    time.sleep(0.001)
""",
    "forked child": """
work = world.all_reduce(x, async_op=True)
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
work.wait()
world.all_reduce(x)
assert (x == 4).all()
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_is_clean(ending):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + ENDINGS[ending]]

    def main():
        subprocess.run(command, check=True, timeout=HANG_TIMEOUT / 2)

    with Job(2) as job:
        processes = [job.fork(rank, main) for rank in range(2)]
        job.results()
        assert [process.output() for process in processes] == ["", ""]
