"""One job with a parameter server, a pipeline and data parallelism.

    plait run -n 5 python examples/pipeline_with_servers.py [--steps 150]

Rank 0 serves an embedding table. Ranks 1-2 and ranks 3-4 are two replicas of a model in two stages,
the first of which looks its rows up in that table. Each further pair of ranks is another replica.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import plait.ps
from plait.torch import Embedding, Pipeline

STAGES = 2
FIELDS, DIM, ROWS = 3, 8, 256


def clicks(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Rows of ids from a huge range. A row is a click if most of its ids are odd."""
    ids = torch.randint(500, (ROWS, FIELDS), generator=generator) * 1_000_000_007
    return ids, ((ids % 2).sum(1, keepdim=True) > FIELDS // 2).float()


def make_stage(job: plait.ps.Job, position: int) -> nn.Module:
    if position == 0:
        table = job.table("ids", dim=DIM, optimizer=plait.ps.Adagrad(lr=0.1))
        return nn.Sequential(Embedding(table), nn.Flatten(), nn.Linear(FIELDS * DIM, 32), nn.ReLU())
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


def train(job: plait.ps.Job, steps: int) -> None:
    replica, position = divmod(job.index, STAGES)
    stage = make_stage(job, position)
    optimizer = torch.optim.Adam(stage.parameters(), lr=0.01)
    generator = torch.Generator().manual_seed(replica)  # A replica's stages draw the same batches.
    with Pipeline(
        stage,
        microbatches=4,
        loss_fn=binary_cross_entropy_with_logits,
        replicas=job.num_workers // STAGES,
        group=job.worker_group,
    ) as pipe:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = pipe.step(*clicks(generator))
            optimizer.step()
            job.step()
            if job.is_first_worker and (step in (1, steps) or step % 25 == 0):
                print(f"step {step}: loss {loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    with plait.ps.init(servers=1) as job:
        if job.num_workers % STAGES:
            parser.error(f"it takes 1 rank for the server, and {STAGES} for each replica")
        if job.is_server:
            job.serve()
        else:
            train(job, steps)


if __name__ == "__main__":
    main()
