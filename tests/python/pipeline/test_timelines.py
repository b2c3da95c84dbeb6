"""A pipeline's timeline: its times, its activations, its table and its picture."""

# ruff: noqa: E402

import sys
from xml.etree import ElementTree

import pytest

import plait
from plait.pipeline import NodeError

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

from pipeline.models import WIDTH, Function, batch, linear, on_ranks, perceptron
from plait.torch import Pipeline, Timeline
from plait.torch._pipeline.graphs import planned_order
from plait.torch._pipeline.schedules import SCHEDULES, GPipe
from plait.torch._pipeline.timelines import recorder

ROW = WIDTH * 8  # Bytes.


def timeline_of(pipe, *arguments):
    pipe.step(*arguments)
    return pipe.timeline()


def test_times_are_right_whatever_the_clocks_of_the_ranks():
    @on_ranks(2)
    def _(world):
        # Each message takes 0.5. Rank 0 does F F B B, and rank 1 does F B F B.
        times = [[0, 1, 1, 2, 7, 9, 12, 14], [1.5, 3.5, 3.5, 6.5, 6.5, 8.5, 8.5, 11.5]]
        pipe = Pipeline(linear(), 2, lambda output, _: output.sum())
        # A difference that the messages allow is no sign of another clock, and so it stays.
        for ahead, stays in (1000, 0), (-3, 0), (0.25, 0.25):
            readings = [50 + time + ahead * world.rank for time in times[world.rank]]
            recorder.perf_counter = iter(readings).__next__
            timeline = timeline_of(pipe, *batch(4))
            measured, planned = timeline.measured, timeline.planned
            found = [[time for span in row for time in span[3:]] for row in measured.passes]
            assert found == [times[0], [time + stays for time in times[1]]]
            assert (measured.duration, planned.duration) == (14, 13)
            assert measured.idle == pytest.approx([8 / 14, 4 / 14])
            assert planned.idle == pytest.approx([7 / 13, 3 / 13])
        lines = str(timeline).splitlines()
        assert [line[:41] for line in lines] == [
            "1f1b: 2 ranks, 2 stages, 2 micro-batches",
            "measured: 14 s, planned: 13 s",
            "rank  idle  planned  stage  held   peak  ",
            "   0   57%      54%      0     2  160 B  ",
            "   1   29%      23%      1     1   88 B  ",
        ]
        assert lines[3][41:] == "F--F---.................B------..........B------"


def test_every_schedule_runs_in_its_planned_order():
    @on_ranks(3)
    def _(world):
        for name, schedule in SCHEDULES.items():
            for options in [{}] + [{"recompute": True}] * (name == "zero-bubble"):
                own = schedule.stages_per_rank or 2
                pipe = Pipeline(list(perceptron(own)), 5, mse_loss, name, **options)
                timeline = timeline_of(pipe, *batch(5))
                for track in timeline.measured, timeline.planned:
                    orders = [[span[:3] for span in row] for row in track.passes]
                    assert orders == planned_order(pipe._layout, 5)
                plan = Timeline.plan(name, 3, 5, stages=3 * own, **options)
                assert (timeline.held, timeline.stages) == (plan.held, plan.stages)


def test_a_plan_has_the_known_bubbles_and_memory():
    for name, duration, held in [
        ("gpipe", 33, [8, 8, 8, 8]),
        ("1f1b", 33, [4, 3, 2, 1]),
        ("zero-bubble", 27, [5, 5, 5, 5]),
    ]:
        plan = Timeline.plan(name, 4, 8)
        assert (plan.planned.duration, plan.held, plan.measured) == (duration, held, None)
        assert plan.planned.idle == pytest.approx([1 - 24 / duration] * 4)
    assert Timeline.plan("zero-bubble", 4, 8, recompute=True).held == [5, 4, 3, 1]
    assert Timeline.plan("1f1b", 4, 8, skips=[(0, 3)]).planned.duration == 33
    for arguments, options, cause in [
        (("2f2b", 2, 2), {}, "schedule is '2f2b'"),
        (("1f1b", 0, 2), {}, "ranks is 0"),
        (("1f1b", 2, 0), {}, "microbatches is 0"),
        (("gpipe", 2, 2), {"stages": 3}, "3 stages cannot be divided"),
        (("zero-bubble-v", 2, 2), {"stages": 2}, "has 2 of the stages on each rank"),
        (("1f1b", 2, 2), {"skips": [(1, 0)]}, "must lead to a later"),
    ]:
        with pytest.raises(plait.ArgumentError, match=cause):
            Timeline.plan(*arguments, **options)


def test_each_replica_has_its_last_training_step_or_an_error():
    @on_ranks(4)
    def _(world):
        replica = world.rank // 2
        pipe = Pipeline(linear(), 3 + replica, mse_loss, replicas=2)
        pipe.evaluate(*batch(4))
        with pytest.raises(plait.ArgumentError, match="none has run yet"):
            pipe.timeline()
        timeline = timeline_of(pipe, *batch(4))
        assert (timeline.replica, timeline.microbatches) == (replica, 3 + replica)
        assert timeline.ranks == [2 * replica, 2 * replica + 1]
        pipe.evaluate(*batch(2))
        assert pipe.timeline() == timeline

        with pytest.raises(NodeError):
            pipe.step(batch(4)[0], batch(4 + replica)[1])
        with pytest.raises(plait.ArgumentError, match="the last one failed"):
            pipe.timeline()
        empty = timeline_of(pipe, *batch(0))
        assert (empty.measured.passes, empty.peak_bytes) == ([[], []], [0, 0])
        assert "0 micro-batches" in str(empty)
        pipe.close()
        with pytest.raises(plait.CancelledError):
            pipe.timeline()


def test_a_long_step_of_many_shapes_has_a_bounded_record_and_few_counts():
    @on_ranks(1)
    def _(world):
        counts, count = [], recorder.activation_bytes
        recorder.activation_bytes = lambda *arguments: counts.append(1) or count(*arguments)
        pipe = Pipeline([linear(), linear()], 1, mse_loss, "interleaved")
        inputs = [torch.ones(rows, WIDTH) for rows in range(200, 500)]
        for _ in range(2):
            recorder.perf_counter = iter(range(10**6)).__next__
            timeline = timeline_of(pipe, inputs, inputs)
            assert len(counts) <= 2 * 24
        assert len(timeline.measured.passes[0]) == 4 * 256
        assert (timeline.measured.duration, timeline.planned.duration) == (8 * 300 - 1, 4 * 300)
        assert timeline.peak_bytes[0] == timeline.held[0] * 499 * ROW
        assert timeline_of(pipe, inputs[:1], inputs[:1]).peak_bytes[0] == 200 * ROW


def test_activations_are_counted_once_and_without_side_effects():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, None)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    def rows_kept(function, layer=None, **options):
        """By the first of two stages, for each row of a micro-batch and besides its output."""
        stage = nn.Sequential(layer or linear(), Function(lambda _, x: function(x) + 0))
        pipe = Pipeline([stage, linear()], 2, mse_loss, "gpipe", **options)
        return timeline_of(pipe, *batch(6)).peak_bytes[0] / (6 * ROW) - 1

    @on_ranks(1)
    def _(world):
        calls = []

        def noted(x):
            calls.append(1)
            return x.exp()

        def packed(x):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.float()], unpack):
                return x.sin()

        def unpack(parts):
            calls.append(1)
            return parts[0].double()

        frozen = linear().requires_grad_(False)
        assert rows_kept(lambda x: x) == 0
        assert rows_kept(lambda x: x.tanh().sin()) == 1
        assert rows_kept(lambda x: x[:, :1] * x.sin()) == 2
        assert rows_kept(lambda x: frozen(x)) == 0
        assert rows_kept(Square.apply) == 1
        assert rows_kept(lambda x: torch.sparse.mm(torch.eye(3).to_sparse(), x)) <= 1
        assert rows_kept(packed) == 0.5
        assert len(calls) == 2
        assert rows_kept(noted, recompute=True) == 0
        assert rows_kept(lambda x: checkpoint(noted, x, use_reentrant=False)) == 0
        assert rows_kept(lambda x: checkpoint(noted, x, use_reentrant=True)) == 1
        assert len(calls) == 2 + 3 * 4

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))

        def as_dtensor(x):
            return DTensor.from_local(x, mesh, [Replicate()]).tanh().sin().to_local()

        assert rows_kept(as_dtensor, group=world) == 1
        for reshard in True, False:
            layers = nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh())
            fully_shard(layers, mesh=mesh, reshard_after_forward=reshard)
            assert rows_kept(lambda x: x, layers, group=world) == 3  # One is the input's copy.


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_cuda_passes_that_send_include_their_kernels():
    @on_ranks(2)
    def _(world):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

        def slow(own, x):
            events[0].record()
            torch.cuda._sleep(10**8)
            events[1].record()
            return own.layer(x)

        pipe = Pipeline(Function(slow, layer=linear()).cuda(), 2, mse_loss)
        pipe.step(*batch(4))
        timeline = timeline_of(pipe, *batch(4))
        _, last = (span for span in timeline.measured.passes[world.rank] if span.kind == "forward")
        assert last.end - last.start > 0.9 * events[0].elapsed_time(events[1]) / 1000
        assert timeline.peak_bytes[0] == 4 * ROW * 2  # The output, and the input's copy.
        assert "On a GPU" in str(timeline)


def test_pictures_are_valid_whatever_the_name(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")

    class Odd(GPipe):
        name = "<a> & $\\b$\0"

    def words_of(svg):
        return [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]

    @on_ranks(1)
    def _(world):
        pipe = Pipeline([linear(), linear()], 2, mse_loss, Odd())
        recorder.perf_counter = iter(range(100)).__next__
        timeline_of(pipe, *batch(4)).save(tmp_path / "step.svg")
        words = words_of((tmp_path / "step.svg").read_bytes())
        assert "<a> & $\\b$ : 1 rank, 2 stages, 2 micro-batches" in words
        assert {"Measured: 15 s", "47%", "160 B", "2 micro-batches"} <= set(words)
        assert words.count("s1") == 8
        timeline_of(pipe, *batch(0)).save(tmp_path / "empty.png")
        assert (tmp_path / "empty.png").read_bytes().startswith(b"\x89PNG")
        words = words_of(Timeline.plan("1f1b", 1, 10_000)._repr_svg_())
        assert len(words) < 200
        assert any("Only the start" in each for each in words)

    plan = Timeline.plan("1f1b", 1, 1)
    with pytest.raises(plait.ArgumentError, match="must end in"):
        plan.save(tmp_path / "plan.txt")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plan.save(tmp_path / "plan.svg")
    assert plan._repr_svg_() is None
    assert not (tmp_path / "plan.svg").exists()
