"""A small training run with all that could make bits depend on the ranks, and ways to start it."""

import functools
import hashlib
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import plait
from joining import jobs as joining_jobs
from plait.torch import Elastic
from plait.torch._elastic import timeouts
from ranks import HANG_TIMEOUT, NO_LAUNCHER, Job, Latch

STEPS = 12


@dataclass
class Outcome:
    bits: str
    losses: dict
    events: list
    size: int

    @property
    def kinds(self):
        return [event.kind for event in self.events]


def bits_of(*tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor is None:
            digest.update(b"none")
        elif tensor.numel():
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


class Training:
    """Dropout, batch normalisation, AdamW, a schedule, and all three global generators."""

    newcomers_wanted = None  # A latch for each job that takes newcomers.

    def __init__(self, shards=8, width=16, first_seed=0, **options):
        torch.manual_seed(first_seed)
        self.model = nn.Sequential(
            nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 7, 7], 0.5)
        self.events, self.losses, self.calls = [], {}, []
        self.in_loss = lambda step, shard: None
        options.setdefault("on_change", self.events.append)
        self.trainer = Elastic(
            self.model, self.optimizer, shards, state={"schedule": self.schedule}, **options
        )

    def loss(self, step, shard):
        self.calls.append((step, shard))
        inputs = torch.randn(5, 6) * random.random() + np.random.rand()
        value = nn.functional.mse_loss(self.model(inputs), inputs[:, :3])
        self.in_loss(step, shard)
        return value

    def run(self, steps=STEPS, before=lambda step: None):
        for step in self.trainer.steps(steps):
            before(step)
            noise = torch.randn(3)
            self.losses[step] = self.trainer.backward(self.loss).item()
            self.model[3].bias.grad += 0.01 * noise * random.random() * np.random.rand()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
        return self.outcome()

    def outcome(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        bits = bits_of(*self.model.state_dict().values(), *moments)
        return Outcome(bits, self.losses, self.events, self.trainer.size)

    def await_newcomers(self, count=1):
        """Lets the newcomers start, and returns once they wait to join. All members call it."""
        Training.newcomers_wanted.arrive()
        joining_jobs.await_newcomers(self.trainer.group, count)


def start(job, rank, main, floor=HANG_TIMEOUT, **variables):
    """Runs `main(rank)`. By default no rank is dropped for being slow, as on a loaded machine."""

    def run():
        torch.set_num_threads(1)
        set_floor(floor)
        try:
            return main(rank)
        finally:
            if plait._context._open is not None:
                plait.init().close()

    return job.fork(rank, run, **variables)


def set_floor(seconds):
    timeouts.FLOOR = timeouts.FLOOR_WITHOUT_RETURN = seconds
    timeouts.WARM_UP_FLOOR = HANG_TIMEOUT


def open_job(size, **variables):
    """A job that takes newcomers."""
    Training.newcomers_wanted = Latch()
    return joining_jobs.open_job(size, **variables)


def run(size, main, killed=(), **variables):
    """Returns each rank's `main(rank)`, in a job that takes no newcomers."""
    with Job(size, **variables) as job:
        for rank in range(size):
            start(job, rank, main)
        return job.results(killed=killed)


def alone(main):
    """Returns `main()` from a process without a launcher's variables."""
    return run(1, lambda _: main(), **NO_LAUNCHER)[0]


@functools.cache
def calm(steps=STEPS, **options):
    return alone(lambda: Training(**options).run(steps))


def assert_calm(outcomes, steps=STEPS, **options):
    """All that finished have the bits of an undisturbed run, and each loss that they saw."""
    expected, finished = calm(steps, **options), [each for each in outcomes if each is not None]
    assert finished
    for outcome in finished:
        assert outcome.losses.items() <= expected.losses.items()
        assert outcome.bits == expected.bits


def exit_status_of(action):
    try:
        action()
    except SystemExit as stop:
        return stop.code
    return None
