"""A backward pass in two halves gives the gradients of a whole one, and does no work twice."""

# ruff: noqa: E402

import copy
import functools
import random
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from plait.torch._pipeline.backward import backward_to_inputs

from .models import WIDTH, Function, assert_close, assert_same_gradients, linear, on_ranks


class Product(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        Product.calls += 1
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class Sine(torch.autograd.Function):
    """Its backward pass can run only once."""

    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [x.detach().cos()]
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slopes.pop()


def selectively_checkpointed(function, x):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def used_twice(weight, x):
    return (x * weight).sin() * weight


def doubled_by_a_hook(layer, x):
    output = layer(x)
    output.register_hook(lambda gradient: gradient * 2)
    return output


def written_into_a_view(layer, x):
    output = x.clone()
    output[:, :2] *= layer.bias[:2]
    return output


LAYERS = [
    lambda layer, x: layer(x).tanh(),
    lambda layer, x: layer(x[None])[0],
    lambda layer, x: nn.functional.linear(x, layer.weight),
    lambda layer, x: nn.functional.linear(x, layer.weight, x.cos()),
    lambda layer, x: nn.functional.linear(x, layer.weight, layer.bias * 2),
    lambda layer, x: torch.addmm(layer.bias, x, layer.weight.t(), alpha=2, beta=3),
    lambda layer, x: (layer.weight @ x.t()).t(),
    lambda layer, x: x + layer.bias,
    lambda layer, x: x * layer.bias.exp().sum(),
    lambda layer, x: x + layer(x).relu_(),
    lambda layer, x: layer(x.detach()) + x,
    lambda layer, x: nn.functional.layer_norm(x, (WIDTH,), layer.bias, layer.weight[0]),
    lambda layer, x: (lambda weight: (x @ weight).sin() @ weight)(layer.weight.cos()),
    lambda layer, x: torch.cat([x, layer.weight]).chunk(2)[0][: len(x)],
    lambda layer, x: nn.functional.conv1d(x[..., None], layer.weight[..., None])[..., 0],
    lambda layer, x: torch.cummax(x * layer.bias, 1).values,
    lambda layer, x: Product.apply(x, layer.weight),
    lambda layer, x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False),
    lambda layer, x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=True),
    lambda layer, x: used_twice(Sine.apply(layer.bias), x),
    lambda layer, x: used_twice(selectively_checkpointed(layer, layer.weight)[0], x),
    lambda layer, x: selectively_checkpointed(lambda x: (x + layer(layer.weight)[0]).sin(), x),
    doubled_by_a_hook,
    written_into_a_view,
]


def random_stage(draw):
    """Its layers share a few weights. Its outputs include a bare input and a bare weight."""
    weights = nn.ModuleList(linear() for _ in range(3))
    weights[0].weight.requires_grad_(draw.random() < 0.7)
    steps = [(draw.choice(LAYERS), draw.randrange(3)) for _ in range(draw.randint(1, 6))]
    extras = draw.sample(range(4), draw.randrange(3))

    def forward(stage, x, _unused):
        values = [x]
        for function, index in steps:
            values.append(function(stage.weights[index], values[-1]))
        others = [x, values[1], stage.weights[1].bias, stage.weights[2].weight * 3]
        return values[-1], *(others[index] for index in extras)

    return Function(forward, weights=weights)


def test_random_stages_get_the_gradients_of_a_whole_pass():
    @on_ranks(1)
    def splits(_):
        count = 0
        for seed in range(300):
            stage = random_stage(random.Random(seed))
            reference = copy.deepcopy(stage)
            for each in (stage, reference):
                each.weights[1].weight.register_hook(lambda gradient: gradient * 3)
            ours = [torch.randn(3, WIDTH, requires_grad=True) for _ in range(2)]
            theirs = copy.deepcopy(ours)
            outputs = stage(*ours)
            seeds = tuple(map(torch.randn_like, outputs))
            torch.autograd.backward(reference(*theirs), seeds)
            remaining = backward_to_inputs(outputs, seeds, ours)
            assert_close([x.grad for x in ours], [x.grad for x in theirs])
            if remaining is not None:
                count += 1
                remaining.accumulate()
            assert_close([x.grad for x in ours], [x.grad for x in theirs])
            assert_same_gradients(stage, reference)
        return count

    assert splits[0] > 80


def test_each_half_does_its_own_products_and_the_second_frees_the_activations():
    @on_ranks(1)
    def _(_):
        layers = nn.ModuleList(linear() for _ in range(3))
        x = torch.randn(4, WIDTH, requires_grad=True)
        hidden = layers[0](x).tanh()
        activations = weakref.ref(hidden.untyped_storage())
        output = layers[2](Product.apply(layers[1](hidden), torch.eye(WIDTH)))
        product = 2 * 4 * WIDTH * WIDTH

        with FlopCounterMode(display=False) as first:
            remaining = backward_to_inputs((output,), (torch.ones_like(output),), [x])
        del hidden, output
        assert first.get_total_flops() == (3 + 2) * product
        assert all(parameter.grad is None for parameter in layers.parameters())
        assert activations() is not None

        layers[0].weight.register_hook(lambda _: None)  # This takes the path of any other node.
        with FlopCounterMode(display=False) as second:
            remaining.accumulate()
        assert second.get_total_flops() == 3 * product
        assert Product.calls == 1
        assert activations() is None


def test_only_the_checkpointed_layers_get_their_gradients_early_and_are_recomputed_once():
    @on_ranks(1)
    def _(_):
        plain, saving, calls = linear(), linear(), []
        saving.register_forward_pre_hook(lambda *_: calls.append(None))
        x = torch.randn(4, WIDTH, requires_grad=True)
        output = checkpoint(saving, plain(x), use_reentrant=False)
        remaining = backward_to_inputs((output,), (torch.ones_like(output),), [x])
        assert (plain.weight.grad is None, saving.weight.grad is None) == (True, False)
        remaining.accumulate()
        assert plain.weight.grad is not None
        assert len(calls) == 2


def test_a_compiled_stage_and_one_under_autocast():
    @on_ranks(1)
    def _(_):
        torch.set_default_dtype(torch.float32)
        for compiled in (False, True):
            stage = Function(lambda s, x: s.own(s.own(x).relu()), own=linear())
            reference = copy.deepcopy(stage)
            x = torch.randn(4, WIDTH, requires_grad=True)
            with torch.autocast("cpu"):
                output = (torch.compile(stage, backend="aot_eager") if compiled else stage)(x)
                expected = reference(x.detach())
            expected.sum().backward()
            remaining = backward_to_inputs((output,), (torch.ones_like(output),), [x])
            assert (remaining is None) == compiled
            if remaining is not None:
                remaining.accumulate()
            torch.testing.assert_close(
                stage.own.weight.grad, reference.own.weight.grad, rtol=0.02, atol=0.02
            )
