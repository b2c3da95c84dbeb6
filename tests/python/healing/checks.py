"""What the soak requires of the steps that its processes have logged."""

import itertools
import statistics
from collections import defaultdict
from typing import NamedTuple

# A rank that was left out finishes its step alone, and may log the step before that late.
STALE_STEPS = 2
MEMORY_SLACK = 4 << 20


class Step(NamedTuple):
    pid: int
    step: int
    bits: int
    rank: int
    size: int
    memory: int
    descriptors: int
    threads: int


def wrong_bits(steps, reference):
    expected = {each.step: each.bits for each in reference}
    wrong = next((each for each in steps if each.bits != expected[each.step]), None)
    return [f"process {wrong.pid} has other bits at step {wrong.step}"] if wrong else []


def second_jobs(steps):
    """Two jobs show as two processes that each make step after step as rank 0, at the same time."""
    runs, latest = [], {}
    for position, each in enumerate(steps):
        run, step = latest.pop(each.pid, (None, None))
        if each.rank == 0:
            if step != each.step - 1:
                runs.append((each.pid, run := []))
            run.append(position)
            latest[each.pid] = run, each.step
    spans = [(run[0], run[-1 - STALE_STEPS], pid) for pid, run in runs if len(run) > STALE_STEPS]
    return [
        f"processes {a} and {b} led two jobs at step {steps[start].step}"
        for (_, end, a), (start, _, b) in itertools.pairwise(sorted(spans))
        if start < end
    ]


def growth(steps):
    """Compares the second and the last quarter of the longest life. Returns problems and a line."""
    lives = defaultdict(list)
    for each in steps:
        lives[each.pid].append(each)
    life = max(lives.values(), key=len)
    quarter = len(life) // 4
    problems, figures = [], []
    for name, slack in (("memory", MEMORY_SLACK), ("descriptors", 12), ("threads", 1)):
        early, late = (
            statistics.median_low(getattr(each, name) for each in part)
            for part in (life[quarter : 2 * quarter], life[-quarter:])
        )
        figures.append(f"{name} {early:,} to {late:,}")
        if late > early + slack:
            problems.append(f"growth in {figures[-1]}")
    return problems, f"one process lived for {len(life):,} steps: {', '.join(figures)}"
