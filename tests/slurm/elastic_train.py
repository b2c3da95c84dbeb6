"""The program of the elastic tests. It follows the manual's rules for pre-emptible machines.

Its steps are slow until the file `hurry` exists. Rank 0 appends each new size to the file `sizes`.
"""

import hashlib
import sys
import time
from pathlib import Path

if Path("weights").exists():
    sys.exit(0)

import torch

import plait.torch

torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
trainer = plait.torch.Elastic(model, optimizer, shards=3, checkpoint="checkpoints")


def loss(_step, _shard):
    inputs = torch.randn(16, 8)
    return torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))


size = None
for _ in trainer.steps(1000):
    trainer.backward(loss)
    optimizer.step()
    if trainer.rank == 0 and trainer.size != size:
        with Path("sizes").open("a") as file:
            print(trainer.size, file=file)
    size = trainer.size
    if not Path("hurry").exists():
        time.sleep(0.25)

if trainer.rank == 0:
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    Path("weights").write_text(hashlib.sha256(weights).hexdigest())
