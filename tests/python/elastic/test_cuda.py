"""A model on a GPU keeps its bits through a death, a newcomer and a checkpoint."""

import pytest
import torch
from torch import nn

from elastic.jobs import STEPS, Training, alone, bits_of, open_job, run, start
from elastic.test_joining import add
from plait.torch import Elastic
from ranks import die

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def on_gpu(**options):
    torch.set_default_device("cuda")
    return Training(**options)


def test_a_cuda_job_loses_a_rank_gains_one_and_resumes(tmp_path):
    def member(rank):
        def before(step):
            if (rank, step) == (0, 2):
                die()
            if step == 4:
                training.await_newcomers()

        training = on_gpu(checkpoint=tmp_path)
        return training.run(8, before)

    with open_job(3) as job:
        for rank in range(3):
            start(job, rank, member)
        add(job, lambda: on_gpu(first_seed=9, checkpoint=tmp_path).run(8))
        _, *outcomes = job.results(killed=[0])
    assert outcomes[0].kinds == ["lost", "joined"]
    assert len({outcome.bits for outcome in outcomes}) == 1

    resumed = run(2, lambda _: on_gpu(first_seed=5, checkpoint=tmp_path).run())
    assert list(resumed[0].losses) == list(range(8, STEPS))
    assert [outcome.bits for outcome in resumed] == [alone(lambda: on_gpu().run()).bits] * 2


def test_cuda_autocast_with_a_grad_scaler_and_a_fused_optimiser():
    def main(_rank=0):
        torch.manual_seed(0)
        model, scaler = nn.Linear(3, 1).cuda(), torch.amp.GradScaler(init_scale=8)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        trainer = Elastic(model, optimizer, shards=2, state={"scaler": scaler})

        def loss(step, shard):
            overflow = torch.inf if (step, shard) == (2, 1) else 1
            return scaler.scale(model(torch.randn(3, device="cuda")).sum() * overflow)

        for _ in trainer.steps(4):
            with torch.autocast("cuda"):
                trainer.backward(loss)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model.weight]["step"] == 3
        return bits_of(*model.parameters()), scaler.get_scale()

    assert run(3, main) == [alone(main)] * 3
