"""Seeds the global random number generators from a place in the job, whichever rank is there."""

import hashlib
import random
import struct

import numpy as np
import torch

# These take the place of a shard's number, for the code outside the loss.
BEFORE_BACKWARD = -1
AFTER_BACKWARD = -2


def seed_generators(seed: int, step: int, shard: int) -> None:
    digest = hashlib.blake2b(struct.pack("<Qqq", seed, step, shard), digest_size=20).digest()
    # All three are Mersenne Twisters, so equal seeds would give them related streams.
    for_torch, for_python, for_numpy = struct.unpack("<QQI", digest)
    # Until CUDA is in use, torch.manual_seed() records a stack trace in each call.
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)
