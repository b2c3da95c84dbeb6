"""Each schedule has the idle time and the memory that the manual gives, and users can add one."""

# ruff: noqa: E402

import itertools
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import mse_loss

import plait
from plait.torch import Pipeline, Schedule
from plait.torch._pipeline.graphs import Layout, planned_order
from plait.torch._pipeline.schedules import SCHEDULES

from .models import assert_same_gradients, batch, on_ranks, perceptron, unsplit, with_reference


def duration(orders, stages, costs):
    """When the last pass ends, if each starts as soon as its rank and its input are ready."""
    ends, clocks = {}, [0] * len(orders)
    pending = [list(reversed(order)) for order in orders]
    while any(pending):
        for rank, passes in enumerate(pending):
            while passes:
                kind, stage, microbatch = passes[-1]
                source = {"forward": stage - 1, "backward": stage + 1, "weights": -1}[kind]
                ready = ends.get((kind, source, microbatch)) if 0 <= source < stages else 0
                if ready is None:
                    break
                ends[passes.pop()] = clocks[rank] = max(clocks[rank], ready) + costs[kind]
    return max(clocks)


def peak(order, freeing):
    changes = Counter({"forward": 1, freeing: -1})
    return max(itertools.accumulate(changes[each.kind] for each in order))


@pytest.mark.parametrize(
    ("name", "share_of_idle_time", "most_held"),
    [
        ("1f1b", 1, lambda ranks, _: ranks),
        ("gpipe", 1, lambda _, microbatches: microbatches),
        ("zero-bubble", 1 / 3, lambda ranks, _: ranks + 1),
        ("zero-bubble-v", 1 / 6, lambda ranks, _: 2 * ranks),
    ],
)
def test_idle_time_and_memory(name, share_of_idle_time, most_held):
    schedule = SCHEDULES[name]
    chunks = schedule.stages_per_rank or 1
    costs = {"forward": 1, "backward": 2 - schedule.splits_backward, "weights": 1}
    freeing = "weights" if schedule.splits_backward else "backward"
    for ranks in range(1, 9):
        for microbatches in range(2 * ranks - 1, 4 * ranks + 2):
            orders = planned_order(Layout(ranks, ranks * chunks, schedule), microbatches)
            idle = duration(orders, ranks * chunks, costs) / (3 * chunks) - microbatches
            assert idle == pytest.approx((ranks - 1) * share_of_idle_time), (ranks, microbatches)
            assert max(peak(order, freeing) for order in orders) <= most_held(ranks, microbatches)


def test_the_last_stage_sends_its_gradient_before_it_has_its_weights_gradients():
    @on_ranks(2)
    def events(world):
        stage, seen = perceptron(1)[0], []
        stage.register_forward_pre_hook(lambda *_: seen.append("F"))
        stage[1].register_full_backward_hook(lambda *_: seen.append("B"))
        stage[0].weight.register_hook(lambda _: seen.append("W"))
        Pipeline(stage, 4, mse_loss, "zero-bubble").step(*batch(4))
        return "".join(seen)

    assert events == ["FFFBWFBWBWBW", "FBFBFBWFBWWW"]


class Reversed(Schedule):
    splits_backward = True

    def rank_of(self, stage, ranks):
        return ranks - 1 - stage

    def max_in_flight(self, stage, ranks, stages):
        return 2 * (stages - stage) - 1


def test_a_schedule_of_the_users_own():
    @on_ranks(3)
    def _(world):
        stages, reference = with_reference(perceptron(3))
        own, (inputs, targets) = 2 - world.rank, batch(7)
        Pipeline(stages[own], 7, mse_loss, Reversed()).step(inputs, targets)
        mse_loss(unsplit(reference, inputs), targets).backward()
        assert_same_gradients(stages[own], reference[own])

        with pytest.raises(plait.ArgumentError, match=r"'Reversed' places .* \[2, 1, 0, -1"):
            Pipeline(perceptron(2), schedule=Reversed())
        with pytest.raises(plait.ArgumentError, match="must be one of"):
            Pipeline(stages[own], schedule=Reversed)
        stuck, different = Reversed(), Reversed()
        stuck.max_in_flight = lambda *_: 0
        with pytest.raises(plait.ArgumentError, match="must deadlock"):
            Pipeline(stages[own], schedule=stuck)
        different.max_in_flight = lambda *_: 1 + world.rank
        with pytest.raises(plait.MismatchError, match="nodes, edges or options"):
            Pipeline(stages[own], schedule=different)
