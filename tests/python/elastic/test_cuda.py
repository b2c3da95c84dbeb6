"""A model on a GPU keeps its bits through a death, a newcomer and a checkpoint."""

import pytest
import torch

from elastic.jobs import STEPS, Training, alone, open_job, run, start
from elastic.test_joining import add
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
