"""A rank of run.py's elastic section: `elastic_step.py ROUNDS FOLDER`.

Times a training step of one MLP under plait.torch.Elastic, with one shard a rank, and under DDP on
Plait. Both get the same batches.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import turns
from ddp_step import LEARNING_RATE, STEPS_PER_ROUND, Trainer, make_batch, make_mlp
from torch import nn

import plait.torch


class ElasticTrainer:
    def __init__(self, steps: int) -> None:
        self.model = make_mlp()
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=LEARNING_RATE)
        self._elastic = plait.torch.Elastic(
            self.model, self._optimizer, shards=dist.get_world_size()
        )
        self._random = torch.Generator().manual_seed(dist.get_rank())
        self._steps = iter(self._elastic.steps(steps))
        next(self._steps)

    def time_step(self) -> float:
        """The time includes what Elastic does between this step and the next."""
        inputs, labels = make_batch(self._random)

        def loss(_step: int, shard: int) -> torch.Tensor:
            assert shard == dist.get_rank(), "Elastic has dropped a rank"
            return nn.functional.cross_entropy(self.model(inputs), labels)

        dist.barrier()
        start = time.perf_counter()
        self._optimizer.zero_grad()
        self._elastic.backward(loss)
        self._optimizer.step()
        next(self._steps, None)
        return time.perf_counter() - start


def main(rounds: int, folder: Path) -> None:
    os.environ["PLAIT_JOIN"] = folder.name  # A job that heals also looks out for newcomers.
    api = turns.join(folder)
    ddp = Trainer(api.groups["plait"], "cpu")
    elastic = ElasticTrainer((1 + rounds) * STEPS_PER_ROUND)

    contenders = {"plait": elastic.time_step, "DDP": ddp.time_step}
    times = turns.time_in_turns(api, contenders, rounds, STEPS_PER_ROUND)

    ours, theirs = elastic.model.state_dict(), ddp.model.module.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    turns.finish(api, folder, times)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
