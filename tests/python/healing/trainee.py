"""The soak's training process, and the log in which all of them record what they do."""

import os
import random
import time
import zlib
from pathlib import Path

import torch
from torch import nn

from plait.torch import Elastic
from plait.torch._elastic import checkpoint_file, gradients, membership, timeouts, transfer

SHARDS = 6
PHASES = ("join", "copy", "save", "sum")


class Log:
    """Lines of words in one file. Each is one append, so processes need no lock."""

    def __init__(self, path):
        self._writer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._reader = Path(path).open("rb", buffering=0)  # noqa: SIM115
        self._rest = b""

    def write(self, *words):
        os.write(self._writer, " ".join(map(str, (os.getpid(), *words))).encode() + b"\n")

    def read(self):
        """The new lines, as (pid, kind, words)."""
        *lines, self._rest = (self._rest + self._reader.read()).split(b"\n")
        return [(int(w[0]), w[1], w[2:]) for w in (line.decode().split() for line in lines)]

    def close(self):
        os.close(self._writer)
        self._reader.close()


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
    """Frozen ranks are dropped sooner, and the job soon forgets that they came back."""
    timeouts.FLOOR, timeouts.WARM_UP_FLOOR, timeouts._HALF_LIFE_STEPS = 1.0, 3.0, 5


def _resources():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))  # noqa: PTH208
    return pages * os.sysconf("SC_PAGE_SIZE"), *counts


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
