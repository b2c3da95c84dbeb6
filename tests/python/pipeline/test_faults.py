"""plait.torch.Pipeline with bad arguments, failing stages, and each kind of group."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import plait
from plait.pipeline import NodeError
from plait.torch import Pipeline, split_sequential
from pytorch import jobs as torch_jobs
from ranks import Latch, die

from .models import (
    Function,
    assert_close,
    assert_same_gradients,
    batch,
    linear,
    on_ranks,
    perceptron,
    unsplit,
    with_reference,
)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_failed_step_is_named_everywhere_and_leaves_the_gradients(replicas):
    @on_ranks(2 * replicas)
    def _(world):
        stages, reference = with_reference(perceptron(2))
        position, culprit = world.rank % 2, world.size - 2
        calls = []

        def fail_once(_):
            calls.append(None)
            if world.rank == culprit and len(calls) == 7:
                raise FloatingPointError("overflow")

        stages[0][0].weight.register_hook(fail_once)
        pipe = Pipeline(stages[position], 4, mse_loss, replicas=replicas)
        inputs, targets = batch(8)
        for fails in (False, True, False):
            if fails:
                where = f'"stage 0 backward" on rank {culprit} failed at micro-batch 2 of step 1'
                with pytest.raises(NodeError, match=f"{where}: FloatingPointError: overflow"):
                    pipe.step(inputs, targets)
            else:
                pipe.step(inputs, targets)
                mse_loss(unsplit(reference, inputs), targets).backward()
            assert_same_gradients(stages[position], reference[position])


def test_a_step_can_be_tried_again_while_a_checkpoints_error_is_handled():
    @on_ranks(1)
    def _(world):
        stages, reference = with_reference(perceptron(2))
        pipe = Pipeline(stages, 2, mse_loss, "gpipe", recompute=True)
        inputs, targets = batch(4)
        with pytest.raises(NodeError, match="shapes cannot be multiplied") as raised:
            pipe.step(inputs[:, 1:], targets)
        assert raised.value.__cause__.__traceback__
        pipe.step(inputs, targets)
        mse_loss(unsplit(reference, inputs), targets).backward()
        assert_same_gradients(stages, reference)


def test_bad_batches_and_losses_are_named_on_all_ranks():
    @on_ranks(2)
    def _(world):
        x, y = batch(8)
        pipe = Pipeline(linear(), 3, mse_loss)
        for inputs, targets, message in [
            (None, y, "this NoneType holds none"),
            (x.numpy(), y, "this ndarray holds none"),
            ((x, x[:5]), y, r"have \[8, 5\] rows"),
            (x, y[:7], "targets has 7 rows, but inputs has 8"),
            ([x, x], [y], "targets is a list of 1, but the step has 2"),
        ]:
            with pytest.raises(NodeError, match=message):
                pipe.step(inputs, targets)
        assert pipe.step(x, y).isfinite()
        with pytest.raises(NodeError, match="needs a loss_fn"):
            Pipeline(linear()).step(x, y)
        with pytest.raises(NodeError, match=r"its loss has shape \(8, 5\)"):
            Pipeline(linear(), loss_fn=torch.sub).step(x, y)
        with pytest.raises(NodeError, match="must return a tuple"):
            Pipeline(linear(), loss_fn=mse_loss, skips=[(0, 1)]).step(x, y)
        pipe.close()
        with pytest.raises(plait.CancelledError, match="closed"):
            pipe.step(x, y)


def test_pipelines_with_different_replicas_share_a_group():
    @on_ranks(4)
    def _(world):
        pipes = [Pipeline(linear(), 2, mse_loss, replicas=replicas) for replicas in (1, 2, 4, 1)]
        for last in (1, 3):
            stage = linear()
            tied = {"w": stage.weight} if world.rank in (0, last) else None
            pipes.append(Pipeline(stage, 2, mse_loss, tied=tied))
        assert all(pipe.step(*batch(4)).isfinite() for pipe in pipes)


def test_bad_and_unequal_settings_are_refused():
    @on_ranks(2)
    def _(world):
        stage = linear()
        for options, message in [
            ({"stage": torch.sin}, r"must be an nn\.Module"),
            ({"stage": [stage, linear()]}, 'need schedule="interleaved"'),
            (
                {"schedule": "zero-bubble-v"},
                "has 2 of the stages on each rank, but this rank gave 1",
            ),
            ({"stage": nn.LazyLinear(2)}, "has lazy parameters"),
            ({"microbatches": 0}, "microbatches is 0"),
            ({"microbatches": 2.0}, "must be an integer"),
            ({"loss_fn": "mse"}, "must be callable"),
            ({"schedule": "zigzag"}, "must be one of"),
            ({"replicas": 3}, "2 ranks cannot be divided among 3"),
            ({"skips": [(1, 0)]}, "must lead to a later one"),
            ({"skips": (0, 1)}, "must be pairs"),
            ({"tied": {"w": linear().weight}}, "must name a parameter of this rank's stage"),
        ]:
            error = (plait.ArgumentError, plait.MismatchError)[world.rank]
            with pytest.raises(error, match=message):
                Pipeline(**{"stage": stage} | (options if world.rank == 0 else {}))
        with pytest.raises(plait.MismatchError, match=r"rank 1: .*'gpipe'"):
            Pipeline(stage, schedule=("1f1b", "gpipe")[world.rank])
        with pytest.raises(plait.MismatchError, match="only stage 0 has the tied weight 'w0'"):
            Pipeline(stage, tied={f"w{world.rank}": stage.weight})
        with pytest.raises(plait.ArgumentError, match="failed on the example: RuntimeError"):
            split_sequential(nn.Sequential(linear(), linear()), 2, torch.ones(2, 99))
        with pytest.raises(plait.ArgumentError, match="1 layers cannot make 2 stages"):
            split_sequential(nn.Sequential(linear()), 2, None)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble", "zero-bubble-v"])
def test_a_dead_rank_ends_the_step_in_all_replicas_and_each_names_it(schedule):
    @on_ranks(4)
    def _(world):
        stage = Function(lambda s, x: die() if world.rank == 3 else s.own(x), own=linear())
        stages = [linear(), stage] if schedule == "zero-bubble-v" else stage
        pipe = Pipeline(stages, 4, mse_loss, schedule, replicas=2)
        for _ in range(2):
            with pytest.raises(plait.PeerError, match=r"^plait: [^\n]*rank 3 \(") as raised:
                pipe.step(*batch(8))
            assert raised.value.ranks[0] == 3
        assert stage.own.weight.grad is None


def test_the_timeout_bounds_the_wait_for_a_replica():
    timed_out = Latch()

    @on_ranks(2)
    def _(world):
        pipe = Pipeline(linear(), 2, mse_loss, replicas=2, timeout=0.5)
        if world.rank == 0:
            with pytest.raises(plait.TimeoutError, match=r"waited 0\.5 s .* for rank 1"):
                pipe.step(*batch(4))
            timed_out.arrive()
        timed_out.wait()


def test_replicas_must_all_train_or_all_evaluate():
    @on_ranks(2)
    def _(world):
        pipe = Pipeline(linear(), 2, mse_loss, replicas=2)
        with pytest.raises(plait.MismatchError, match="1 of 2 called step"):
            (pipe.step if world.rank else pipe.evaluate)(*batch(4))


@pytest.mark.parametrize("trainer", [0, 1])
def test_stages_must_all_train_or_all_evaluate(trainer):
    @on_ranks(2)
    def _(world):
        pipe = Pipeline(linear(), 2, mse_loss)
        with pytest.raises(plait.MismatchError, match=r"some called step\(\), and the rest"):
            (pipe.step if world.rank == trainer else pipe.evaluate)(*batch(4))


def test_all_ranks_must_clip_alike():
    @on_ranks(4)
    def _(world):
        stage = linear()
        pipe = Pipeline(stage, 2, mse_loss, replicas=2)
        pipe.step(*batch(4))
        before = stage.weight.grad.clone()
        for odd in [(0.02, 2), (0.01, 1), (0.01, float("inf")), (0.01, -1)]:
            with pytest.raises(plait.MismatchError, match=r"max_norm=0\.01, norm_type=2\.0"):
                pipe.clip_grad_norm_(*odd if world.rank == 3 else (0.01, 2))
        with pytest.raises(plait.ArgumentError, match="must be above 0"):
            pipe.clip_grad_norm_(1, 0)
        assert stage.weight.grad.equal(before)
        assert pipe.clip_grad_norm_(0.01) > pipe.clip_grad_norm_(0.01)


def test_replicas_must_have_the_same_shapes():
    @on_ranks(2)
    def _(world):
        stage = nn.Linear(*[(2, 3), (3, 2)][world.rank], bias=False)
        with pytest.raises(plait.MismatchError, match="shapes of their parameters: rank 1 differs"):
            Pipeline(stage, 2, mse_loss, replicas=2)


def test_a_step_ends_when_the_rank_that_it_waits_for_goes_on_to_shrink():
    @on_ranks(3)
    def _(world):
        if world.rank == 2:
            world.barrier()
            die()
        pipe = Pipeline(linear(), 2, mse_loss, group=world.subgroup([0, 1]))
        world.barrier()
        with pytest.raises(plait.PeerError, match="rank 2"):
            world.barrier() if world.rank == 0 else pipe.step(*batch(4))
        assert world.shrink().members == [0, 1]


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_deadline_ends_the_step(schedule):
    timed_out = Latch()

    @on_ranks(2)
    def _(world):
        stage = Function(lambda _, x: timed_out.wait() or x) if world.rank == 1 else linear()
        pipe = Pipeline(stage, 2, mse_loss, schedule, timeout=0.2 if world.rank == 0 else None)
        with pytest.raises(
            plait.TimeoutError, match=r"did not end in 0\.2 s: rank 0 waits for rank 1"
        ):
            pipe.step(*batch(4))
        timed_out.arrive()


def train_and_compare(rank, size, device="cpu", **options):
    torch.manual_seed(0)
    stages, reference = with_reference(perceptron(size).double())
    inputs, targets = (each.double() for each in batch(7))
    expected = mse_loss(unsplit(reference, inputs), targets)
    expected.backward()
    with Pipeline(stages[rank].to(device), 3, mse_loss, **options) as pipe:
        assert_close(pipe.step(inputs, targets), expected)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        assert_close(pipe.clip_grad_norm_(0.1), norm)
    assert_same_gradients(stages[rank].cpu(), reference[rank])


@pytest.mark.parametrize("backend", ["gloo", "plait"])
def test_it_uses_torchs_default_group_and_its_subgroups(backend):
    if backend == "plait":
        plait.torch.build_adapter()

    def body():
        rank = dist.get_rank()
        for _ in range(2):
            train_and_compare(rank, 3)
        ends = dist.new_group([0, 2])
        if rank != 1:
            train_and_compare(rank // 2, 2, group=ends)

    torch_jobs.run(3, body, backend)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("devices", [("cuda", "cuda", "cuda"), ("cpu", "cuda", "cpu")])
def test_cuda_stages(devices):
    @on_ranks(3)
    def _(world):
        for recompute in (False, True):
            train_and_compare(world.rank, 3, devices[world.rank], recompute=recompute)
