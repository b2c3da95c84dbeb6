"""Training that loses a rank halfway and finishes without a restart.

plait run --keep-going -n 3 python examples/survive_a_lost_rank.py
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import plait.torch

STEPS = 200


def loss_on_a_batch(model: nn.Module) -> torch.Tensor:
    inputs = torch.randn(32, 8)
    return nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))


class Trainer:
    def __init__(self, crash_at_step: int | None) -> None:
        self.model = nn.Linear(8, 1)
        self.step = 0
        self.crash_at_step = crash_at_step

    def run(self) -> None:
        """Trains on the current default group, from the state of its rank 0."""
        # A failure can leave survivors one step apart. DDP copies rank 0's weights; all other
        # state (here the step, elsewhere the optimiser's too) must follow them.
        wrapped = DistributedDataParallel(self.model)
        step = torch.tensor(self.step)
        dist.broadcast(step, src=0)
        self.step = int(step)

        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)
        while self.step < STEPS:
            if self.step == self.crash_at_step:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss_on_a_batch(wrapped).backward()
            optimizer.step()
            self.step += 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, lose a rank, and finish.")
    parser.add_argument("--victim", type=int, default=1, help="the rank that kills itself")
    victim = parser.parse_args().victim

    dist.init_process_group("plait")
    torch.manual_seed(dist.get_rank())
    trainer = Trainer(crash_at_step=STEPS // 2 if dist.get_rank() == victim else None)
    while True:
        try:
            trainer.run()
        except RuntimeError:
            lost = plait.torch.failed_ranks()
            if not lost:
                raise
            print(f"lost rank {lost[0]} in step {trainer.step}; going on without it", flush=True)
        else:
            break
        # Not in the handler: its traceback keeps the old DDP wrapper and its gradient hooks alive.
        dist.shrink_group(lost)

    torch.manual_seed(0)
    loss = loss_on_a_batch(trainer.model).item()
    print(f"finished on {dist.get_world_size()} ranks with loss {loss:.2e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
