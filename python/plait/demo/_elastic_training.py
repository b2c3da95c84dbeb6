"""One rank of `plait demo --chaos`. It prints nothing, and reports to the journal."""

import hashlib
import os
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from plait.demo._chaos_plan import SHARDS, plan_rounds
from plait.demo._corpus import Corpus
from plait.demo._journal import Entry, Journal
from plait.demo._model import make_gpt
from plait.demo._recipe import CONTEXT, SEED, learning_rate
from plait.demo._training import make_optimizer, update
from plait.torch import Elastic

_POLL_S = 0.01


def hash_weights(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _await_newcomer(trainer: Elastic, journal: Journal, ready: Entry) -> None:
    """Returns on all ranks together, once a newcomer waits at any of them."""
    while not trainer.group.waiting:
        if any(entry.kind == "ready" and entry.step == ready.step for entry in journal.read()):
            return
        time.sleep(_POLL_S)
    journal.write(ready)


def train(text: str, steps: int, journal_path: str, rounds: int) -> None:
    rank, ranks, pid = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.getpid()
    journal, corpus = Journal(journal_path), Corpus(text)
    plan = plan_rounds(rounds, ranks, steps)
    torch.manual_seed(SEED)
    model = make_gpt(len(corpus.alphabet), CONTEXT)
    optimizer = make_optimizer(model)
    trainer = Elastic(model, optimizer, shards=SHARDS, on_change=lambda event: None)

    def loss(step: int, shard: int) -> Tensor:
        inputs, targets = (rows[shard::SHARDS] for rows in corpus.training_batch(step))
        return cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    for step in trainer.steps(steps):
        mean_loss = trainer.backward(loss)
        update(model, optimizer, learning_rate(step, steps))
        optimizer.zero_grad()
        journal.write(Entry("step", rank, pid, step, str(mean_loss.item())))
        # A real job would not wait. This one may be over before a rank has imported PyTorch.
        if trainer.size < ranks and any(step in each.waiting_steps for each in plan):
            _await_newcomer(trainer, journal, Entry("ready", rank, pid, step))
    journal.write(Entry("done", rank, pid, steps, hash_weights(model)))
