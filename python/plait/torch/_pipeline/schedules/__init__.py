"""The schedules, by name. Each has a file of its own."""

from typing import Any

from plait._errors import ArgumentError
from plait.torch._pipeline.schedules.gpipe import GPipe
from plait.torch._pipeline.schedules.one_f_one_b import Interleaved, OneFOneB
from plait.torch._pipeline.schedules.schedule import Schedule
from plait.torch._pipeline.schedules.zero_bubble import ZeroBubble
from plait.torch._pipeline.schedules.zero_bubble_v import ZeroBubbleV

__all__ = ["SCHEDULES", "Schedule", "find_schedule"]

SCHEDULES = {
    each.name: each for each in (OneFOneB(), GPipe(), Interleaved(), ZeroBubble(), ZeroBubbleV())
}


def find_schedule(schedule: Any) -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    if isinstance(schedule, str) and schedule in SCHEDULES:
        return SCHEDULES[schedule]
    raise ArgumentError(
        f"plait: schedule is {schedule!r}, but must be one of {tuple(SCHEDULES)}, or a Schedule"
    )
