"""Schedules with several stages a rank, or a split backward pass, on a GPU that the ranks share."""

# ruff: noqa: E402

import itertools

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn.functional import mse_loss

from plait.torch import Pipeline

from .models import assert_close, assert_same_gradients, batch, on_ranks, perceptron, with_reference
from .test_training import expect, own_stages

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def test_schedules_on_cuda_equal_one_process():
    schedules = [("gpipe", 2), ("interleaved", 2), ("zero-bubble", 1), ("zero-bubble-v", 2)]

    @on_ranks(3)
    def _(world):
        for (schedule, chunks), recompute in itertools.product(schedules, (False, True)):
            stages, reference = with_reference(perceptron(world.size * chunks).cuda())
            own = own_stages(schedule, world, len(stages))
            stages, expected = (nn.ModuleList(each[i] for i in own) for each in (stages, reference))
            with Pipeline(stages, 6, mse_loss, schedule, recompute=recompute) as pipe:
                for rows in (12, 7):  # The gradients accumulate over these steps.
                    inputs, targets = (each.cuda() for each in batch(rows))
                    loss = pipe.step(inputs, targets)
                    assert_close(loss.cpu(), expect(reference, inputs, targets).cpu())
                    assert_same_gradients(stages, expected)
