"""A rank of run.py's wide section: `wide_host.py FOLDER`.

Makes collectives and sends to its neighbours, and then counts what it holds.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np

import plait
from plait.bench._measure import RESULTS_FILE


def count_resources() -> dict[str, float]:
    """Memory is the proportional share, so the ranks' values add up to the host's."""
    mappings = re.findall(
        r"/memfd:plait-(\w+).*?^Pss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    rings = [int(kib) for kind, kib in mappings if kind == "rings"]
    return {
        "pairs of rings mapped": len(rings),
        "rings, KiB": sum(rings),
        "all shared memory, KiB": sum(int(kib) for _, kib in mappings),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
    }


def main(folder: Path) -> None:
    world = plait.init().world
    for count in (1, 1 << 20):
        values = np.ones(count, np.float32)
        world.all_reduce(values)
        assert (values == world.size).all()
    sending = world.send(values, (world.rank + 1) % world.size, async_op=True)
    world.recv(np.empty_like(values), (world.rank - 1) % world.size)
    sending.wait()
    world.barrier()
    own = count_resources()
    everyone = np.empty((world.size, len(own)))
    world.all_gather(everyone, np.array(list(own.values()), np.float64))
    if world.rank == 0:
        found = dict(zip(own, everyone.T.tolist(), strict=True))
        (folder / RESULTS_FILE).write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
