"""Measures a rank's peak memory while it loads and saves, as a multiple of its stage's weights.

    PYTHONPATH=tests/python plait run -n 2 python -m pretrained.memory NAME FOLDER [dtype]
"""

import re
import sys
from pathlib import Path

import transformers

import plait
from plait.torch import Pipeline


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, folder, dtype):
    """Returns the bytes of the weights, and the growth at the peak of the load and of the save."""
    before = _status_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    with Pipeline.from_pretrained(name, dtype=dtype) as pipe:
        loading = _status_bytes("VmHWM") - before
        pipe.save_pretrained(folder)
        return sum(p.nbytes for p in pipe.parameters()), loading, _status_bytes("VmHWM") - before


if __name__ == "__main__":
    import plait.torch._pipeline.pretrained.pipeline

    name, folder, dtype = (*sys.argv[1:], "auto")[:3]
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(name))]
    rank = plait.init().world.rank
    size, loading, saving = measure(name, folder, dtype)
    print(f"rank {rank}: {size / 1e6:.0f} MB, {loading / size:.2f} and {saving / size:.2f} times")
