"""Training in which ranks may die and join at any time. Every run prints the same hash.

plait run --restart -n 3 python examples/elastic_training.py
plait run --restart -n 3 python examples/elastic_training.py --kill-every 700

The last bits depend on the number of threads, so this program fixes it.
"""

import argparse
import hashlib
import os
import signal

import torch
from torch import nn

import plait.torch


def main() -> None:
    parser = argparse.ArgumentParser(description="Train while ranks come and go.")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kill-every", type=int, metavar="STEPS", help="rank 0 kills itself")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="where to save, and to resume from")
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    trainer = plait.torch.Elastic(
        model, optimizer, shards=6, state={"schedule": schedule}, checkpoint=options.checkpoint
    )

    def loss(step: int, shard: int) -> torch.Tensor:
        inputs = torch.randn(64, 8)  # Seeded by the step and the shard, like the dropout.
        return nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))

    for step in trainer.steps(options.steps):
        mean_loss = trainer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if trainer.rank == 0 and step % 200 == 0:
            print(f"step {step}: loss {mean_loss:.3f}", flush=True)
        is_due = options.kill_every and (step + 1) % options.kill_every == 0
        if is_due and trainer.rank == 0 and trainer.size > 1:
            os.kill(os.getpid(), signal.SIGKILL)

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
