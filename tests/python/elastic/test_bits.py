"""Any number of ranks gives the same bits, and those are the right gradients."""

import copy
import ctypes
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic.jobs import STEPS, Training, alone, assert_calm, bits_of, calm, run
from plait.torch import Elastic
from plait.torch._elastic import seeds
from process_info import reset_peak, status_bytes

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("size", "shards"), [(2, 8), (3, 8), (8, 8), (3, 13), (4, 13), (4, 3), (2, 1)]
)
def test_any_number_of_ranks_gives_the_bits_of_one(size, shards):
    def main(rank):
        training = Training(shards, first_seed=rank)
        return training.run(), training.calls

    outcomes, calls = zip(*run(size, main), strict=True)
    assert_calm(outcomes, shards=shards)
    assert all(len(outcome.losses) == STEPS and not outcome.events for outcome in outcomes)
    everything = [(step, shard) for step in range(STEPS) for shard in range(shards)]
    assert sorted(call for each in calls for call in each) == everything


def test_the_result_is_that_of_plain_pytorch():
    def main():
        elastic, plain = Training(), Training()
        for training in (elastic, plain):  # AdamW would amplify the rounding of a zero gradient.
            training.model[0].bias.requires_grad_(False)
        elastic.run()
        for step in range(STEPS):
            seeds.seed_generators(0, step, seeds.BEFORE_BACKWARD)
            noise, total = torch.randn(3), 0
            for shard in range(8):
                seeds.seed_generators(0, step, shard)
                value = plain.loss(step, shard) / 8
                value.backward()
                total += value.item()
                plain.model[1].track_running_stats = False
            plain.model[1].track_running_stats = True
            assert total == pytest.approx(elastic.losses[step], rel=1e-5)
            seeds.seed_generators(0, step, seeds.AFTER_BACKWARD)
            plain.model[3].bias.grad += 0.01 * noise * random.random() * np.random.rand()
            plain.optimizer.step()
            plain.optimizer.zero_grad()
            plain.schedule.step()
        torch.testing.assert_close(elastic.model.state_dict(), plain.model.state_dict())

    alone(main)


def test_random_numbers_differ_by_seed_step_and_shard():
    def main():
        drawn = []
        for seed in (1, 2):
            training = Training(3, seed=seed)
            training.in_loss = lambda *_: draw()

            def draw():
                drawn.extend([torch.rand(()).item(), random.random(), np.random.rand()])

            training.run(3, lambda _: draw())
        assert len(set(drawn)) == len(drawn) == 2 * 3 * 4 * 3

    alone(main)
    assert calm(first_seed=1).losses[0] != calm().losses[0]


class Awkward(nn.Module):
    """Parameters and buffers of every kind that needs care."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4, sparse=True)
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.experts = nn.ParameterList(torch.randn(4) for _ in range(3))
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.typed = nn.ParameterList(
            nn.Parameter(torch.randn(5, dtype=dtype))
            for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.complex64)
        )
        self.twins = nn.ParameterList(torch.randn(2, 2) for _ in range(2))
        self.zeros, self.scalar = nn.Parameter(torch.ones(3)), nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.ones(0, 2))
        self.register_buffer("replaced", torch.ones(4))
        self.register_buffer("visits", torch.zeros(()), persistent=False)
        self.register_buffer("positions", torch.arange(3).expand(2, 3), persistent=False)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, step, shard):
        x = self.embedding(torch.randint(9, (6,))).requires_grad_()
        x = checkpoint(lambda x: self.first(nn.functional.dropout(x)), x, use_reentrant=True)
        x = checkpoint(self.tied, x, use_reentrant=False)
        x = self.frozen(x) * self.replaced * (1 + self.visits)
        self.replaced, self.cache = 0.5 * self.replaced + x.detach().mean(0), torch.zeros(shard + 2)
        self.visits += 1
        total = x.square().mean() * self.scalar + self.empty.sum()
        if shard % 3 == 1:
            total = total + (self.experts[step % 3] * torch.randn(4)).sum()
        if shard == 2:
            total = total + (self.zeros * -0.0).sum()
        twins = self.twins[0].view(4) + self.twins[1].view(4)  # Their gradients share memory.
        total = total + (twins * torch.randn(4)).sum()
        total = total + self.conv(torch.randn(1, 2, 3, 3)).square().mean()
        return total + sum((each * torch.randn(5)).abs().mean() for each in self.typed)


def train_awkward_model(counts, autocast, device="cpu"):
    """Returns the gradients' bits. A rank alone also compares them with a plain sum in float64."""
    torch.manual_seed(0)
    if device != "cpu":
        torch.set_default_device(device)
    model, outside = Awkward(), nn.Parameter(torch.tensor(2.0))
    optimizers = [torch.optim.SGD(model.parameters(), 0.01, 0.9), torch.optim.Adam([outside])]
    trainer, bits = Elastic(model, optimizers, shards=7), []

    def loss(model, step, shard):
        value = model(step, shard) * outside
        if not counts:
            return value
        return (value * shard, torch.tensor(shard)) if shard else (torch.zeros(()), 0)

    def plain_step(step):
        gradients, mean = {}, 0
        for shard in range(counts, 7):
            twin = copy.deepcopy(model)
            seeds.seed_generators(0, step, shard)
            with torch.autocast(device, enabled=autocast):
                value = twin(step, shard) * outside * (shard / 21 if counts else 1 / 7)
            value.backward()
            mean += value.item()
            for name, parameter in twin.named_parameters():
                if parameter.grad is not None:
                    gradients[name] = gradients.get(name, 0) + parameter.grad.to_dense().cdouble()
        return gradients, mean

    def compare(mean, gradients, plain_mean):
        assert mean.item() == pytest.approx(plain_mean, rel=1e-5)
        for name, parameter in model.named_parameters():
            assert (parameter.grad is None) == (name not in gradients), name
            if parameter.grad is not None:
                error = 0.03 if autocast or parameter.element_size() == 2 else 1e-5
                actual = parameter.grad.cdouble()
                torch.testing.assert_close(actual, gradients[name], rtol=error, atol=error)

    for step in trainer.steps(3):
        expected = plain_step(step) if trainer.size == 1 else None
        with torch.autocast(device, enabled=autocast):
            mean = trainer.backward(partial(loss, model))
        if expected:
            compare(mean, *expected)
        assert model.conv.weight.grad.stride() == model.conv.weight.stride()
        assert model.unused.weight.grad is None
        assert model.zeros.grad.signbit().all()
        assert model.visits == step + 1
        bits.append(bits_of(mean, outside.grad, *(p.grad for p in model.parameters())))
        for optimizer in optimizers:
            optimizer.step()
    return bits, bits_of(*model.state_dict().values())


def test_awkward_parameters_buffers_and_losses():
    def main(_rank=0):
        return [
            train_awkward_model(*case) for case in [(False, False), (True, False), (False, True)]
        ]

    expected = alone(main)
    assert run(2, main) == [expected] * 2
    assert run(3, main) == [expected] * 3


@needs_gpu
def test_a_cuda_model():
    def main(_rank=0):
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        return [train_awkward_model(counts, False, "cuda") for counts in (False, True)]

    expected = alone(main)
    assert run(2, main) == [expected] * 2
    assert run(3, main) == [expected] * 3


def test_narrow_types_are_summed_in_float32_and_a_count_may_be_zero():
    def main(_rank):
        model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        trainer = Elastic(model, torch.optim.SGD(model.parameters()), shards=4)
        for step in trainer.steps(2):
            terms = [[256, 1, -256, 1], [0] * 4][step]  # In bfloat16, 256 + 1 is 256.
            mean = trainer.backward(lambda step, shard: (model.weight * terms[shard], 1 - step))  # noqa: B023
            assert model.weight.grad.item() == [0.5, 0][step]
        assert mean == 0

    run(1, main)
    run(2, main)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_grad_scaler_works_also_on_a_rank_without_shards(device):
    def main(_rank=0):
        torch.manual_seed(0)
        model, on_gpu = nn.Linear(3, 1, device=device), device == "cuda"
        scaler = torch.amp.GradScaler(device, init_scale=8, growth_interval=2)
        optimizer = torch.optim.Adam(model.parameters(), fused=on_gpu)
        trainer = Elastic(model, optimizer, shards=2, state={"scaler": scaler})

        def loss(step, shard):
            overflow = torch.inf if (step, shard) == (2, 1) else 1
            return scaler.scale(model(torch.randn(3, device=device)).sum() * overflow)

        for _ in trainer.steps(4):
            with torch.autocast(device, enabled=on_gpu):
                trainer.backward(loss)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model.weight]["step"] == 3
        return bits_of(*model.parameters()), scaler.get_scale()

    assert run(3, main) == [alone(main)] * 3


def test_gradient_memory_grows_as_the_logarithm_of_the_shards():
    elements = 1 << 20

    def peak():
        return status_bytes("VmHWM") / (4 * elements)

    def main():
        ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD: freed tensors leave the process.
        model, growth = nn.ParameterList([torch.ones(elements)]), []
        for shards in (2, 2, 64):
            trainer = Elastic(model, torch.optim.SGD(model.parameters()), shards)
            model.zero_grad()
            reset_peak()
            before = peak()
            for _ in trainer.steps(1):
                trainer.backward(lambda *_: model[0].sum())
            growth.append(peak() - before)
        return growth

    _, few, many = alone(main)
    assert many <= few + 8  # Five more levels of the tree, and slack. Linear growth would add 62.
    assert many >= 3  # The measurement does see the partial sums.
