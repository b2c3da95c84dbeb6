"""Measures a rank's peak memory while it loads and saves, as a multiple of its stage's weights.

PYTHONPATH=tests/python plait run -n 2 python -m pretrained.memory NAME FOLDER [dtype]
"""

import ctypes
import sys
import tempfile

from plait.torch import Pipeline
from pretrained import models
from process_info import reset_peak, status_bytes


def _peaks(name, folder, dtype, **options):
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide growth.
    before = status_bytes("VmRSS")
    reset_peak()
    with Pipeline.from_pretrained(name, dtype=dtype, **options) as pipe:
        loading = status_bytes("VmHWM") - before
        pipe.save_pretrained(folder)
        return sum(p.nbytes for p in pipe.parameters()), loading, status_bytes("VmHWM") - before


def measure(name, folder, dtype, **options):
    """Returns the bytes of the weights, and the growth at the peak of the load and of the save."""
    with tempfile.TemporaryDirectory() as tiny:  # It brings in the libraries' code.
        kind = models.AutoConfig.from_pretrained(name).model_type
        _peaks(models.save_tiny(tiny, kind), folder, dtype)
    return _peaks(name, folder, dtype, **options)


if __name__ == "__main__":
    size, loading, saving = measure(*(*sys.argv[1:], "auto")[:3])
    print(f"{size / 1e6:.0f} MB of weights: {loading / size:.2f} and {saving / size:.2f} times")
