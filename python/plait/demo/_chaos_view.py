"""Shows one run of `plait demo --chaos`: ranks' timelines on a terminal, else plain lines."""

import statistics
import time
from collections import deque

from rich.console import Console
from rich.live import Live
from rich.text import Text

from plait.demo._progress import PLAIN_LINES, REDRAW_S, SMOOTHING_STEPS

_MAX_CELLS = 60
_MARGIN = len("rank 11  " + "  restarting")


class RunView:
    def __init__(self, console: Console, ranks: int, steps: int) -> None:
        self._console, self._steps = console, steps
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None
        self._cells = max(1, min(_MAX_CELLS, console.width - _MARGIN, steps))
        self._worked: list[set[int]] = [set() for _ in range(ranks)]  # The cells of each rank.
        self._killed: list[set[int]] = [set() for _ in range(ranks)]
        self._states = ["starting"] * ranks
        self._done = 0
        self._losses: deque[float] = deque(maxlen=SMOOTHING_STEPS)
        self._redraw_at = 0.0

    def __enter__(self) -> "RunView":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.update(self._picture())
            self._live.stop()

    def show_step(self, rank: int, step: int, loss: float) -> None:
        self._worked[rank].add(self._cell(step))
        if self._states[rank] == "starting":
            self._states[rank] = ""
        if step < self._done:
            return
        before, self._done = self._done, step + 1
        self._losses.append(loss)
        tenth_ended = self._done * PLAIN_LINES // self._steps > before * PLAIN_LINES // self._steps
        if tenth_ended and not self._live:
            self._console.print(self._status())

    def show_kill(self, rank: int, pid: int, step: int) -> None:
        self._killed[rank].add(self._cell(step))
        self._states[rank] = "restarting"
        self._console.print(f"{self._at(step)}  [red]rank {rank} is killed[/] (pid {pid})")

    def show_return(self, rank: int, pid: int, step: int, away_s: float) -> None:
        self._states[rank] = ""
        self._console.print(
            f"{self._at(step)}  [green]rank {rank} is back[/] after {away_s:.1f} s (pid {pid}), "
            "with the job's state"
        )

    def refresh(self) -> None:
        if self._live and time.monotonic() >= self._redraw_at:
            self._live.update(self._picture(), refresh=True)
            self._redraw_at = time.monotonic() + REDRAW_S

    def _cell(self, step: int) -> int:
        return step * self._cells // self._steps

    def _at(self, step: int) -> str:
        """Names a step that counts from 0."""
        return f"step {step + 1:{len(str(self._steps))}}/{self._steps}"

    def _status(self) -> str:
        loss = f"  loss {statistics.fmean(self._losses):.3f}" if self._losses else ""
        return self._at(self._done - 1) + loss

    def _picture(self) -> Text:
        worked, killed, away = "=x." if self._console.options.ascii_only else "━✕·"
        picture = Text(no_wrap=True)
        for rank, state in enumerate(self._states):
            picture.append(f"rank {rank:<2}  ")
            for cell in range(self._cells):
                if cell in self._killed[rank]:
                    picture.append(killed, "bold red")
                elif cell in self._worked[rank]:
                    picture.append(worked, "green")
                else:
                    picture.append(away if cell <= self._cell(self._done - 1) else " ", "dim")
            picture.append(f"  {state}\n", "yellow")
        return picture.append(self._status())
