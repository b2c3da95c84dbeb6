"""Shows how far training has come: a bar on a terminal, and ten plain lines anywhere else."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

SMOOTHING_STEPS = 20
REDRAW_S = 0.2
PLAIN_LINES = 10


def show_progress(losses: Iterable[float], steps: int, console: Console) -> None:
    """Consumes `losses`, one for each step."""
    recent: deque[float] = deque(maxlen=SMOOTHING_STEPS)
    # No thread redraws the bar: it would take the GIL from a step that other ranks wait for.
    bar = Progress(
        "step",
        MofNCompleteColumn(),
        BarColumn(),
        "{task.description}",
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        auto_refresh=False,
    )
    task = bar.add_task("", total=steps)
    redraw_at = 0.0
    with bar if console.is_interactive else contextlib.nullcontext():
        for done, loss in enumerate(losses, 1):
            recent.append(loss)
            status = f"loss {statistics.fmean(recent):.3f}"
            bar.update(task, completed=done, description=status)
            if not console.is_interactive:
                if done * PLAIN_LINES // steps > (done - 1) * PLAIN_LINES // steps:
                    console.print(f"step {done:{len(str(steps))}}/{steps}  {status}")
            elif time.monotonic() >= redraw_at:
                bar.refresh()
                redraw_at = time.monotonic() + REDRAW_S
