"""The parts that decide without communicating: the plan, the roll call and the timeouts."""

import math
import random

import pytest

from plait.torch._elastic import roll_call, timeouts
from plait.torch._elastic.plan import Plan, fold


def test_any_number_of_ranks_adds_in_the_same_order():
    draw = random.Random(15)
    cases = [(shards, size) for shards in range(1, 20) for size in range(1, 22)]
    cases += [(draw.randint(1, 700), draw.randint(1, 90)) for _ in range(150)]

    def pair(left, right):
        return left, right

    for shards, size in cases:
        plan = Plan(shards, size)
        assert [shard for held in plan.held for shard in held] == list(range(shards))
        assert len(plan.held[0]) == max(map(len, plan.held)) == math.ceil(shards / size)
        sums = {}
        for held, subtrees in zip(plan.held, plan.subtrees, strict=True):
            assert [shard for node in subtrees for shard in node] == list(held)
            assert len(subtrees) <= 2 * len(held).bit_length()
            sums |= {node: fold(node, min, pair, ()) for node in subtrees}
        assert fold(plan.root, sums.pop, pair, sums) == fold(plan.root, min, pair, ())
        assert not sums
        if size == 2 and shards > 1:
            assert plan.is_level
        if plan.is_level:
            level = [fold(held, min, pair, ()) for held in plan.held]
            while len(level) > 1:
                level = list(zip(level[::2], level[1::2], strict=True))
            assert level == [fold(plan.root, min, pair, ())]


def test_roll_calls_bring_any_members_to_one_step():
    draw = random.Random(15)
    for _ in range(500):
        size = draw.randint(1, 12)
        hosts = [draw.randrange(5) for _ in range(size)]
        steps = [draw.choice([roll_call.NO_STATE, 2, 6, 7]) for _ in range(size)]
        in_step = [step >= 6 and draw.random() < 0.6 for step in steps]
        newest, crossings = max(steps), []
        for _ in range(9):
            match roll_call.decide(steps, in_step, hosts):
                case roll_call.Resume():
                    steps[0] = 0
                case roll_call.FinishStep(team):
                    assert len({steps[rank] for rank in team}) == 1
                    for rank in team:
                        assert in_step[rank]
                        steps[rank], in_step[rank] = steps[rank] + 1, False
                case roll_call.Copy(sources):
                    for receiver, source in sources.items():
                        assert not in_step[receiver]
                        assert not in_step[source]
                        assert steps[source] == max(steps)
                        steps[receiver] = steps[source]
                        crossings += [hosts[receiver]] * (hosts[receiver] != hosts[source])
                case roll_call.Train():
                    break
        else:
            pytest.fail("the roll calls do not end")
        assert set(steps) in ({max(newest, 0)}, {newest + 1})
        assert len(crossings) == len(set(crossings))


def test_a_newcomer_copies_from_its_own_host():
    decision = roll_call.decide([5, 5, 5, roll_call.NO_STATE], [False] * 4, [1, 2, 3, 2])
    assert decision == roll_call.Copy({3: 1})


def test_the_timeout_follows_the_steps():
    clock = timeouts.AdaptiveTimeouts(limit=1800, ranks_can_return=True)
    for seconds in (100, 0.1, 0.1):
        assert clock.for_step() >= timeouts.WARM_UP_FLOOR
        clock.record_step(seconds)
    assert clock.for_step() == timeouts.FLOOR  # A slow first step is no measure of the others.
    clock.expect_warm_up(1)
    assert clock.for_step() == 300  # But it is one of a newcomer's first.
    clock.record_step(0.1)
    clock.record_step(5)
    for _ in range(199):
        clock.record_step(0.1)
    assert clock.for_step() == 15
    clock.record_step(0.1)
    assert clock.for_step() == timeouts.FLOOR
    assert clock.for_step(own_time=1000) == 1800


def test_a_regular_slow_evaluation_stops_being_punished():
    job, slow = (timeouts.AdaptiveTimeouts(limit=1800, ranks_can_return=True) for _ in range(2))
    slow.busy_time = lambda: 20
    for _ in range(3):
        job.record_step(0.1)
        slow.record_step(0.1)
    waits = []
    while job.for_step() < 20:
        slow.record_being_dropped()
        job.merge(*slow.summary())
        waits.append(job.for_step())
    assert waits == [4, 8, 16, 30]
    for _ in range(40_000):
        job.record_step(0.1)
    assert job.for_step() == timeouts.FLOOR
