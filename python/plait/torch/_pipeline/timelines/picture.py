"""Draws a Timeline with Matplotlib. Lengths are in inches, from the top left corner."""

from typing import Any, BinaryIO

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from plait._text import counted
from plait.torch._pipeline.timelines import text
from plait.torch._pipeline.timelines.data import TimelineData
from plait.torch._pipeline.timelines.track import Span, Track

# A box's colour and its label's. They differ in brightness too, for readers who miss the hues.
_COLOURS = {
    "forward": ("#0b62a4", "white"),
    "backward": ("#f0a030", "black"),
    "weights": ("#9fe0c8", "black"),
}
_IDLE, _GREY = "#ebebeb", "#555555"
# A schedule's name is no formula, and an SVG keeps its text as text.
_STYLE: Any = {"font.size": 9, "text.parse_math": False, "svg.fonttype": "none"}

# Of a step in which a rank has more than so many passes, only the first are drawn.
_MOST_PASSES, _FIRST_PASSES = 256, 100
_LEFT, _RIGHT, _HEADER = 0.75, 2.75, 0.42  # Around the panels.
_ABOVE, _BELOW = 0.35, 0.3  # Around each panel's rows.
_DIGIT = 0.068  # The width of a character in a box.


def write(timeline: TimelineData, file: BinaryIO, file_format: str) -> None:
    # The user's style could make the background transparent, or the text white.
    with style.context(["default", _STYLE]):
        _Picture(timeline).figure.savefig(file, format=file_format, dpi=130)


class _Picture:
    def __init__(self, timeline: TimelineData) -> None:
        self._timeline = timeline
        tracks = [track for track in (timeline.planned, timeline.measured) if track]
        rows = [row for track in tracks for row in track.passes]
        whole = max(track.duration for track in tracks)
        cuts = [row[_FIRST_PASSES].start for row in rows if len(row) > _MOST_PASSES]
        self._end = min(cuts, default=whole) or 1.0
        self._axis, self._factor = "time, where a forward pass takes 1", 1.0
        if timeline.measured:
            unit, self._factor = text.time_unit(self._end)
            self._axis = f"time in {unit}"
        self._stages_per_rank = len(timeline.stages[0])
        self._row = max(0.32, 0.2 * self._stages_per_rank)
        self._width = min(max(0.24 * max(map(len, rows)), 7.5), 22)

        below = ", with the stage below" if self._stages_per_rank > 1 else ""
        notes = [f"The number in a box is its micro-batch{below}."]
        notes += [text.GPU_NOTE] * timeline.on_gpu
        if cuts:
            notes.append("Only the start of the step is drawn. The numbers are of the whole step.")
        panel = _ABOVE + self._row * len(timeline.ranks) + _BELOW
        bottom = _HEADER + panel * len(tracks) + 0.25
        self._height = bottom + 0.2 * len(notes)
        self.figure = Figure(figsize=(_LEFT + self._width + _RIGHT, self._height))

        self._write(_LEFT, 0.27, text.title(timeline), size=11, weight="bold")
        for index, track in enumerate(tracks):
            self._add_panel(track, _HEADER + panel * index + _ABOVE, is_plan=index == 0)
        self._write(_LEFT + self._width, bottom - 0.2, self._axis, ha="right", color=_GREY)
        for index, note in enumerate(notes):
            self._write(_LEFT, bottom + 0.2 * index + 0.05, note, color=_GREY)
        self._add_legend({span.kind for row in rows for span in row}, bottom - 0.2)

    def _write(self, x: float, y: float, words: str, **options: Any) -> None:
        inches = self.figure.dpi_scale_trans
        self.figure.text(x, self._height - y, words, transform=inches, va="center", **options)

    def _add_legend(self, kinds: set[str], y: float) -> None:
        handles = [Patch(color=_COLOURS[kind][0], label=kind) for kind in _COLOURS if kind in kinds]
        handles.append(Patch(facecolor=_IDLE, edgecolor="#bbbbbb", label="idle"))
        self.figure.legend(
            handles=handles,
            loc="center left",
            bbox_to_anchor=(_LEFT - 0.11, self._height - y),
            bbox_transform=self.figure.dpi_scale_trans,
            ncols=len(handles),
            frameon=False,
            handlelength=1.2,
            handletextpad=0.5,
            columnspacing=1.2,
        )

    def _add_panel(self, track: Track, top: float, is_plan: bool) -> None:
        timeline, rows = self._timeline, len(track.passes)
        width, tall = self.figure.get_figwidth(), self._row * rows
        place = _LEFT / width, 1 - (top + tall) / self._height
        axes = self.figure.add_axes((*place, self._width / width, tall / self._height))
        axes.set(xlim=(0, self._end * self._factor), ylim=(rows - 0.5, -0.5))
        axes.set_yticks(range(rows), [f"rank {rank}" for rank in timeline.ranks])
        axes.tick_params(axis="y", length=0)
        axes.tick_params(axis="x", colors=_GREY, labelsize=8)
        axes.spines[:].set_visible(False)
        axes.barh(range(rows), track.duration * self._factor, height=0.86, color=_IDLE)
        for row, passes in enumerate(track.passes):
            self._add_boxes(axes, row, passes)

        heading = f"{'Planned' if is_plan else 'Measured'}: "
        heading += text.duration(timeline, track.duration)
        if is_plan and timeline.measured:
            heading += ", with each pass at its mean and no time for messages"
        self._write(_LEFT, top - 0.13, heading, size=10)
        self._add_numbers(track, top, None if is_plan else timeline.peak_bytes)

    def _add_boxes(self, axes: Axes, row: int, passes: list[Span]) -> None:
        corners, colours, edges = [], [], []
        for span in passes:
            inches = (min(span.end, self._end) - span.start) / self._end * self._width
            if inches < 0.004:
                continue
            left, right = span.start * self._factor, min(span.end, self._end) * self._factor
            upper, lower = row - 0.43, row + 0.43
            corners.append([(left, upper), (right, upper), (right, lower), (left, lower)])
            colour, ink = _COLOURS[span.kind]
            colours.append(colour)
            edges.append(min(inches * 12, 0.7))  # In points. A narrow box must keep its colour.
            labels = [(str(span.microbatch), row + 0.02, 8.0)]
            if self._stages_per_rank > 1:
                labels = [(str(span.microbatch), row - 0.15, 8), (f"s{span.stage}", row + 0.23, 6)]
            for words, y, points in labels:
                if inches < _DIGIT * len(words) * points / 8 + 0.015:
                    break
                middle = (left + right) / 2
                axes.text(middle, y, words, color=ink, size=points, ha="center", va="center")
        boxes = PolyCollection(corners, facecolors=colours, edgecolors="white", linewidths=edges)
        axes.add_collection(boxes, autolim=False)

    def _add_numbers(self, track: Track, top: float, peaks: list[int] | None) -> None:
        left = _LEFT + self._width
        idle, name, right = left + 0.5, left + 0.75, left + _RIGHT - 0.15
        self._write(idle, top - 0.13, "idle", ha="right", color=_GREY)
        self._write(name, top - 0.13, "peak activations", color=_GREY)
        for row, stages in enumerate(self._timeline.stages):
            middle = top + self._row * (row + 0.5)
            self._write(idle, middle, f"{track.idle[row]:.0%}", ha="right", weight="bold")
            for index, stage in enumerate(stages):
                y = middle + 0.16 * (index - (len(stages) - 1) / 2)
                peak = counted(self._timeline.held[stage], "micro-batch", "es")
                self._write(name, y, f"stage {stage}", color=_GREY, size=8.5)
                self._write(
                    right, y, text.size(peaks[stage]) if peaks else peak, ha="right", size=8.5
                )
