"""Small models in stages, and the single-process reference that a pipeline must equal."""

import copy

import torch
from torch import nn

import ranks

WIDTH = 5


def on_ranks(size):
    """Runs the decorated `body(world)` at once, in float64 and with equal seeds."""

    def launch(body):
        def main(world):
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float64)
            torch.manual_seed(0)
            return body(world)

        return ranks.run(size, main)

    return launch


class Function(nn.Module):
    """A stage that is `function(self, *arguments)`, with the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def perceptron(count):
    return nn.ModuleList(nn.Sequential(linear(), nn.Tanh()) for _ in range(count))


def batch(rows, *middle):
    return torch.randn(rows, *middle, WIDTH), torch.randn(rows, *middle, WIDTH)


def unsplit(stages, value):
    for stage in stages:
        value = stage(*value) if isinstance(value, tuple) else stage(value)
    return value


def with_reference(stages):
    """Returns the stages, and a copy of them to run in one process as the reference."""
    stages = nn.ModuleList(stages)
    return stages, copy.deepcopy(stages)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


def assert_same_gradients(ours, theirs):
    actual, expected = ({n: p.grad for n, p in m.named_parameters()} for m in (ours, theirs))
    assert_close(actual, expected)
