"""A rank of run.py's ddp section: `ddp_step.py ROUNDS FOLDER [DEVICE]`.

Times a training step of one MLP on Plait, on Gloo, and with a comm hook that does nothing.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import turns
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH = 64
LEARNING_RATE = 0.01
STEPS_PER_ROUND = 16


def do_nothing(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def make_mlp() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(2048, 10))


def make_batch(random: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(BATCH, 784, generator=random), torch.randint(10, (BATCH,), generator=random)


class Trainer:
    def __init__(self, group: dist.ProcessGroup, device: str) -> None:
        self._device = torch.device(device)
        self.model = DistributedDataParallel(make_mlp().to(device), process_group=group)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=LEARNING_RATE)
        self._random = torch.Generator().manual_seed(dist.get_rank())

    def time_step(self) -> float:
        inputs, labels = (each.to(self._device) for each in make_batch(self._random))
        dist.barrier()
        start = time.perf_counter()
        self._optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(inputs), labels).backward()  # type: ignore[no-untyped-call]
        self._optimizer.step()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


def main(rounds: int, folder: Path, device: str = "cpu") -> None:
    api = turns.join(folder)
    trainers = {library: Trainer(group, device) for library, group in api.groups.items()}
    trainers["no-op hook"] = Trainer(api.groups["plait"], device)
    trainers["no-op hook"].model.register_comm_hook(None, do_nothing)

    contenders = {name: trainer.time_step for name, trainer in trainers.items()}
    times = turns.time_in_turns(api, contenders, rounds, STEPS_PER_ROUND)

    ours, theirs = (trainers[library].model.state_dict() for library in ("plait", "gloo"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    turns.finish(api, folder, times)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
