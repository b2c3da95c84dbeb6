"""plait.torch.Timeline: a step's numbers, and the ways to show them."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from plait._checks import positive
from plait._errors import ArgumentError
from plait.torch._pipeline.graphs import planned_order
from plait.torch._pipeline.schedules import Schedule, find_schedule
from plait.torch._pipeline.settings import read_layout
from plait.torch._pipeline.timelines import text
from plait.torch._pipeline.timelines.data import TimelineData
from plait.torch._pipeline.timelines.track import lay_out, most_held

_SUFFIXES = (".png", ".svg", ".pdf")


class Timeline(TimelineData):
    """What each rank does during a training step. Pipeline.timeline() and plan() make one.

    It prints as a table, and shows as a picture in a notebook. TimelineData has its attributes.

    Example:
        >>> timeline = pipe.timeline()
        >>> print(timeline.measured.idle, timeline.peak_bytes)
        >>> timeline.save("step.svg")
    """

    __module__ = "plait.torch"

    @classmethod
    def plan(
        cls,
        schedule: str | Schedule,
        ranks: int,
        microbatches: int,
        *,
        stages: int | None = None,
        skips: Sequence[tuple[int, int]] = (),
        recompute: bool = False,
    ) -> Timeline:
        """A schedule's plan, without a job. A whole backward pass takes 2, and all others take 1.

        `stages` counts those of all ranks, and is by default the fewest that the schedule allows.
        """
        schedule, ranks = find_schedule(schedule), positive("ranks", ranks)
        microbatches = positive("microbatches", microbatches)
        if stages is None:
            stages = ranks * (schedule.stages_per_rank or 1)
        if (stages := positive("stages", stages)) % ranks:
            raise ArgumentError(f"plait: {stages} stages cannot be divided among {ranks} ranks")
        layout = read_layout(ranks, stages, schedule, skips)
        orders = planned_order(layout, microbatches)
        # The first stage has no gradients to send, and so has no reason to split its pass.
        splits = [schedule.splits_backward and not recompute and s > 0 for s in range(stages)]
        costs = [{"forward": 1.0, "backward": 2.0 - each, "weights": 0.0 + each} for each in splits]
        return cls(
            schedule=schedule.name,
            microbatches=microbatches,
            ranks=list(range(ranks)),
            stages=[layout.stages_of(rank) for rank in range(ranks)],
            planned=lay_out(layout, orders, costs),
            held=most_held(orders, splits),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture as .png, .svg or .pdf. It needs Matplotlib."""
        suffix = Path(path).suffix.lower()
        if suffix not in _SUFFIXES:
            raise ArgumentError(f"plait: {str(path)!r} must end in one of {', '.join(_SUFFIXES)}")
        Path(path).write_bytes(self._draw(suffix[1:]))

    def __repr__(self) -> str:
        return text.table(self)

    def _repr_svg_(self) -> str | None:
        """None makes a notebook show the table."""
        return self._draw("svg").decode() if find_spec("matplotlib") else None

    def _draw(self, file_format: str) -> bytes:
        if not find_spec("matplotlib"):
            raise ImportError(
                "plait: a timeline's picture needs Matplotlib: pip install matplotlib"
            )
        from plait.torch._pipeline.timelines import picture

        file = io.BytesIO()
        picture.write(self, file, file_format)
        return file.getvalue()
