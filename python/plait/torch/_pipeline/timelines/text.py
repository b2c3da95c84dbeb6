"""A Timeline as a table for a terminal, and the words that its picture shares."""

from plait._text import counted
from plait.torch._pipeline.timelines.data import TimelineData
from plait.torch._pipeline.timelines.track import Span

GPU_NOTE = "On a GPU, a pass that sends nothing to another rank ends when its kernels are launched."
# For a rank's passes as letters. A plan's table leaves more room.
_MEASURED_COLUMNS, _PLANNED_COLUMNS = 48, 72


def title(timeline: TimelineData) -> str:
    # Control characters would spoil a terminal, and XML forbids them.
    name = "".join(each if each.isprintable() else " " for each in str(timeline.schedule))
    parts = [
        counted(len(timeline.ranks), "rank"),
        counted(len(timeline.held), "stage"),
        counted(timeline.microbatches, "micro-batch", "es"),
    ]
    if timeline.replica is not None:
        parts.append(f"replica {timeline.replica}")
    return f"{name if len(name) <= 40 else name[:37] + '...'}: {', '.join(parts)}"


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit's name, and how many of it make a second."""
    return ("s", 1.0) if seconds >= 1 else ("ms", 1e3)


def duration(timeline: TimelineData, time: float) -> str:
    if timeline.measured is None:
        return f"{time:,.0f} units of time"
    unit, factor = time_unit(time)
    return f"{_rounded(time * factor)} {unit}"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{_rounded(count / 1024**power)} {'KMG'[power - 1]}iB" if power else f"{count} B"


def table(timeline: TimelineData) -> str:
    planned, measured, peaks = timeline.planned, timeline.measured, timeline.peak_bytes
    shown = measured or planned
    times = f"planned: {duration(timeline, planned.duration)}"
    rows = [["rank", "idle", "stage", "held"]]
    if measured:
        times = f"measured: {duration(timeline, measured.duration)}, {times}"
        rows = [["rank", "idle", "planned", "stage", "held", "peak"]]
    scale = _columns_per_time(timeline)
    letters = ["Forward, Backward, Weights" if scale else ""]
    for row, stages in enumerate(timeline.stages):
        cells = [str(timeline.ranks[row])]
        cells += [f"{track.idle[row]:.0%}" for track in (measured, planned) if track]
        strip = _letters(shown.passes[row], shown.duration, scale)
        for stage in stages:
            peak = [size(peaks[stage])] if peaks else []
            rows.append([*cells, str(stage), str(timeline.held[stage]), *peak])
            letters.append(strip)
            cells, strip = [""] * len(cells), ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.rjust, cells, widths), strip]).rstrip()
        for cells, strip in zip(rows, letters, strict=True)
    ]
    return "\n".join([title(timeline), times, *lines, *[GPU_NOTE] * timeline.on_gpu])


def _columns_per_time(timeline: TimelineData) -> float:
    """0 if the passes are too many to be told apart."""
    if (measured := timeline.measured) is None:
        return min(_PLANNED_COLUMNS // timeline.planned.duration, 2)
    fits = measured.duration > 0 and max(map(len, measured.passes)) <= _MEASURED_COLUMNS * 3 // 4
    return _MEASURED_COLUMNS / measured.duration if fits else 0


def _letters(passes: list[Span], whole: float, scale: float) -> str:
    """A pass is its initial, with dashes for as long as it lasts. Dots are idle time."""
    cells = ["."] * round(whole * scale)
    for span in passes:
        start, end = round(span.start * scale), round(span.end * scale)
        if start < end:
            cells[start:end] = span.kind[0].upper().ljust(end - start, "-")
    return "".join(cells)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
