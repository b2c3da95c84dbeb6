"""The progress bar of saves, loads, exports and imports."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from plait._errors import ArgumentError
from plait._text import printable

Report: TypeAlias = Callable[[int, int], object]
ProgressOption: TypeAlias = bool | Report | None


@contextmanager
def reporter(progress: ProgressOption, title: str) -> Iterator[Report | None]:
    """Yields the callback for bytes done and total bytes. It is called on one worker only."""
    if callable(progress):
        yield progress
        return
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    if not isinstance(progress, bool):
        raise ArgumentError(f"plait: progress must be a bool or a function, not {progress!r}")
    with ExitStack() as stack:
        bars: list[Report] = []

        def report(done_bytes: int, total_bytes: int) -> None:
            if not bars:
                bars.append(stack.enter_context(_bar(title, total_bytes)))
            bars[0](done_bytes, total_bytes)

        yield report if progress else None


@contextmanager
def _bar(title: str, total_bytes: int) -> Iterator[Report]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(printable(title), total=total_bytes)
        yield lambda done_bytes, _: bar.update(task, completed=done_bytes)
