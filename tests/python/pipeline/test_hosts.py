"""Pipelines across hosts."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import mse_loss

import plait
from hosts.cluster import cluster
from plait.torch import Pipeline
from ranks import die

from .models import assert_close, assert_same_gradients, batch, perceptron, unsplit, with_reference


def train(world):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for schedule, chunks in [("1f1b", 1), ("gpipe", 1), ("interleaved", 2)]:
        stages, reference = with_reference(perceptron(world.size * chunks))
        own = slice(world.rank, None, world.size)
        with Pipeline(stages[own], 5, mse_loss, schedule) as pipe:
            for length in (1, 1000, 8000):  # Sent inline, in fragments, and whole.
                inputs, targets = batch(7, length)
                expected = mse_loss(unsplit(reference, inputs), targets)
                expected.backward()
                assert_close(pipe.step(inputs, targets), expected)
        assert_same_gradients(stages[own], reference[own])

    stage = perceptron(1)[0]
    if world.rank == 3:
        stage.register_forward_hook(lambda *_: die())
    with pytest.raises(plait.PeerError, match="rank 3"):
        Pipeline(stage, 5, mse_loss).step(*batch(7))
    return True


def test_stages_on_three_hosts_equal_one_process_and_notice_a_death():
    with cluster([1, 2, 1]) as job:
        job.start(train)
        assert job.results() == [True, True, True, None]
