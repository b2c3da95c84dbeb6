"""A rank of run.py's fsdp section: `fsdp_step.py ROUNDS FOLDER`.

Times an FSDP2 training step of a GPT on Plait, Gloo and the `fake` backend.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import turns
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from plait.demo._model import Block, make_gpt

VOCABULARY, CONTEXT, WIDTH, LAYERS = 256, 64, 256, 4
ROWS = 6  # Of each rank, as in `plait demo`.
STEPS_PER_ROUND = 8


class Trainer:
    def __init__(self, group: dist.ProcessGroup) -> None:
        torch.manual_seed(0)
        self._model = make_gpt(VOCABULARY, CONTEXT, layers=LAYERS, width=WIDTH)
        mesh = DeviceMesh.from_group(group, "cpu")
        for layer in self._model:
            if isinstance(layer, Block):
                fully_shard(layer, mesh=mesh)
        fully_shard(self._model, mesh=mesh)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)
        self._random = torch.Generator().manual_seed(dist.get_rank())
        self.loss = torch.zeros(())

    def time_step(self) -> float:
        tokens = torch.randint(VOCABULARY, (ROWS, CONTEXT + 1), generator=self._random)
        dist.barrier()
        start = time.perf_counter()
        self._optimizer.zero_grad()
        logits = self._model(tokens[:, :-1])
        self.loss = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        torch.autograd.backward(self.loss)
        self._optimizer.step()
        return time.perf_counter() - start


def main(rounds: int, folder: Path) -> None:
    api = turns.join(folder)
    groups = api.groups | {"fake": turns.fake_group()}
    trainers = {name: Trainer(group) for name, group in groups.items()}
    contenders = {name: trainer.time_step for name, trainer in trainers.items()}
    times = turns.time_in_turns(api, contenders, rounds, STEPS_PER_ROUND)
    torch.testing.assert_close(trainers["plait"].loss, trainers["gloo"].loss, rtol=0, atol=1e-4)
    turns.finish(api, folder, times)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
