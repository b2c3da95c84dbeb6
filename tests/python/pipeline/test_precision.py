"""Pipelines in float16 and under autocast, and gradients that are scaled or summed in place."""

# ruff: noqa: E402

import copy
import itertools

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

from plait.torch import Pipeline
from plait.torch._pipeline.schedules import SCHEDULES

from .models import (
    WIDTH,
    Function,
    assert_close,
    assert_same_gradients,
    batch,
    linear,
    on_ranks,
    unsplit,
    with_reference,
)

LENGTH = 2048


def labels_with(counts):
    """One row for each micro-batch, with that many counted tokens."""
    labels = torch.randint(WIDTH, (len(counts), LENGTH))
    return labels.masked_fill(torch.arange(LENGTH) >= torch.tensor(counts)[:, None], -100)


def scaled_loss(scale):
    def loss_fn(output, labels):
        logits = output.flatten(0, 1).to(torch.promote_types(output.dtype, torch.float32))
        return cross_entropy(logits, labels.flatten(), reduction="sum") * scale, (labels >= 0).sum()

    return loss_fn


def error_of(model, exact):
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    return max((ours.grad - true.grad).norm() / true.grad.norm() for ours, true in pairs)


def test_float16_is_as_exact_as_one_process_in_any_order_of_counts():
    many = [LENGTH] * 3
    orders = [[0, *many], [1, *many], [*many, 1], [LENGTH, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 9]]

    @on_ranks(2)
    def _(world):
        stages = nn.ModuleList([linear(), linear()]).half()
        inputs = torch.randn(4, LENGTH, WIDTH).half()
        for counts, scale in itertools.product(orders, [1, 2**10, 2**15, 2**17]):
            labels, loss_fn = labels_with(counts), scaled_loss(scale)
            ours, single, exact = (copy.deepcopy(stages) for _ in range(3))
            torch.div(*loss_fn(unsplit(single, inputs), labels)).backward()
            torch.div(*loss_fn(unsplit(exact.double(), inputs.double()), labels)).backward()
            if not error_of(single, exact) < 1:
                assert scale > 2**15  # One process overflows too.
                continue
            with Pipeline(ours[world.rank], 4, loss_fn) as pipe:
                pipe.step(inputs, labels)
            error, usual = (error_of(m[world.rank], exact[world.rank]) for m in (ours, single))
            assert error < 3 * usual + 2e-3, (counts, scale, error, usual)


@pytest.mark.parametrize("size", [1, 2])
def test_a_divisor_that_grows_reaches_shared_weights_skips_and_deferred_inputs(size):
    @on_ranks(size)
    def _(world):
        for name in ("interleaved", "gpipe", "zero-bubble-v"):
            shared = linear()
            middle = [nn.Sequential(linear(), shared) for _ in range(2 * size - 2)]
            first = Function(lambda s, x: (s.own(x), s.own(x).sin()), own=shared)
            last = Function(lambda s, x, skipped: s.own(x) * skipped, own=shared)
            stages, reference = with_reference([first, *middle, last])
            own = SCHEDULES[name].stages_of(world.rank, size, 2 * size)
            loss_fn, labels = scaled_loss(1), labels_with([0, 1, 3, 0, 20, 1, 300, 2000])[:, :400]
            ours = torch.randn(8, 400, WIDTH, requires_grad=True)
            theirs = ours.detach().requires_grad_()
            hidden, skipped = reference[0](theirs * 2)
            output = reference[-1](unsplit(reference[1:-1], hidden), skipped)
            torch.div(*loss_fn(output, labels)).backward()

            options = {"skips": [(0, 2 * size - 1)], "tied": dict(shared.named_parameters())}
            pipe = Pipeline([stages[index] for index in own], 8, loss_fn, name, **options)
            pipe.step(ours * 2, labels)
            for index in own:
                assert_same_gradients(stages[index], reference[index])
            if world.rank == 0:
                assert_close(ours.grad, theirs.grad)


def test_equal_counts_give_the_final_scale_at_once():
    @on_ranks(1)
    def _(_):
        stage, outside = linear(), torch.tensor(2.0, requires_grad=True)
        inputs, _ = batch(6)
        Pipeline(stage, 3, lambda output, _: (output.sum() * outside, 7)).step(inputs)
        assert_close(outside.grad, stage(inputs).sum() / 21)


def test_autocast_reaches_only_forward_passes_and_keeps_no_stale_weights():
    def forward(s, x):
        x = checkpoint(s.kept, s.low(x), use_reentrant=True) if s.reentrant else s.low(x)
        with torch.autocast("cpu", enabled=False):
            return s.full(x.float())

    @on_ranks(2)
    def _(world):
        torch.set_default_dtype(torch.float32)
        cases = [("1f1b", False, False), ("1f1b", True, True), ("zero-bubble", False, False)]
        for schedule, recompute, reentrant in cases:
            stages, reference = with_reference(
                Function(forward, low=linear(), kept=linear(), full=linear(), reentrant=reentrant)
                for _ in range(2)
            )
            pipe = Pipeline(stages[world.rank], 2, mse_loss, schedule, recompute=recompute)
            batches = [batch(8), batch(8)]
            optimizers = [torch.optim.SGD(m.parameters(), 1.0) for m in (stages, reference)]
            with torch.autocast("cpu"):  # One block around all steps.
                for inputs, targets in batches:
                    optimizers[0].zero_grad()
                    pipe.evaluate(inputs, targets)
                    pipe.step(inputs, targets)
                    optimizers[0].step()
            for inputs, targets in batches:
                optimizers[1].zero_grad()
                for x, y in zip(inputs.chunk(2), targets.chunk(2), strict=True):
                    with torch.autocast("cpu"):
                        loss = mse_loss(unsplit(reference, x), y) / 2
                    loss.backward()
                optimizers[1].step()
            pairs = zip(*(m[world.rank].parameters() for m in (stages, reference)), strict=True)
            for ours, theirs in pairs:
                torch.testing.assert_close(ours.grad, theirs.grad)


def test_gradients_that_autograd_makes_views_of_one_tensor_are_kept_apart():
    """With one row, the gradients of `a` and `b` are views of that of their sum."""
    forwards = [
        lambda s, x: (s.own(x) + s.a[None] + s.b[None]).tanh(),
        lambda s, x: (x.flatten() + s.a)[None],
        lambda s, x: s.own(x + s.a[None]) + s.b[None] + s.a[None],
        lambda s, x: (lambda both: s.own(x + both) * both)(s.a[None] + s.b[None]),
    ]

    @on_ranks(2)
    def _(world):
        for forward, name in itertools.product(forwards, ("interleaved", "zero-bubble-v")):
            vectors = [{key: nn.Parameter(torch.randn(WIDTH)) for key in "ab"} for _ in range(4)]
            stages, reference = with_reference(
                Function(forward, own=linear(), **each) for each in vectors
            )
            inputs, targets = batch(6)
            rows = [unsplit(reference, row) for row in inputs.split(1)]
            mse_loss(torch.cat(rows), targets).backward()
            own = SCHEDULES[name].stages_of(world.rank, 2, 4)
            with Pipeline([stages[index] for index in own], 6, mse_loss, name) as pipe:
                pipe.step(inputs, targets)
            for index in own:
                assert_same_gradients(stages[index], reference[index])
