"""The soak's training process. It logs each step, and the start of each phase of PHASES."""

import os
import random
import time
import zlib

import torch
from torch import nn

from plait.torch import Elastic
from plait.torch._elastic import checkpoint_file, gradients, membership, timeouts, transfer
from process_info import status_bytes

SHARDS = 6
PHASES = ("join", "copy", "save", "sum")


class History(nn.Module):
    """A state of 2 MiB, so that copies and saves last long enough to be hit."""

    def __init__(self):
        super().__init__()
        self.register_buffer("losses", torch.zeros(1 << 19))


def _announce(log, owner, name, phase):
    """Logs each call of a function, and delays it a little, so that a fault can meet it."""
    function = getattr(owner, name)

    def announced(*arguments):
        log.write("phase", phase)
        time.sleep(random.SystemRandom().uniform(0, 0.003))
        return function(*arguments)

    setattr(owner, name, announced)


def _shorten_waits():
    """Drops frozen ranks sooner, and keeps it so after dropped ranks have returned."""
    timeouts.FLOOR, timeouts.WARM_UP_FLOOR, timeouts._HALF_LIFE_STEPS = 1.0, 3.0, 5


def _resources():
    counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))  # noqa: PTH208
    return status_bytes("VmRSS"), *counts


def train(log, steps, folder=None, pause=0.0):
    """Logs the bits of each step. Returns the status of a SystemExit, or 0."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    history = History()

    def loss(step, shard):
        time.sleep(pause)
        inputs = torch.randn(5, 6)
        return nn.functional.mse_loss(model(inputs), inputs[:, :3].sin())

    def on_change(event):
        log.write("event", event.kind, event.step)
        print(f"{time.monotonic():.2f} {event}")  # For the report of a failure.

    if folder is not None:
        _shorten_waits()
        _announce(log, membership.Membership, "_regroup", "join")
        _announce(log, transfer, "_move", "copy")
        _announce(log, checkpoint_file, "write", "save")
        _announce(log, gradients.GradientSum, "reduce", "sum")
    try:
        trainer = Elastic(
            model,
            optimizer,
            SHARDS,
            state={"schedule": schedule, "history": history},
            checkpoint=folder,
            checkpoint_every=folder and 8,
            on_change=on_change,
        )
        for step in trainer.steps(steps):
            history.losses[step * 7919 % len(history.losses)] = trainer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bits = 0
            for tensor in [*model.state_dict().values(), history.losses[: 1 if step % 8 else None]]:
                bits = zlib.crc32(tensor.numpy().tobytes(), bits)
            log.write("step", step, bits, trainer.rank, trainer.size, *_resources())
    except SystemExit as stop:
        return stop.code
    return 0
