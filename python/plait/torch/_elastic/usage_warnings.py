"""Warnings about habits that are legal, but mostly make a result depend on the job's faults."""

from typing import Any

from numpy.typing import NDArray

from plait._text import name_ranks, warn
from plait.torch._elastic.state import TrainingState


class UsageWarnings:
    """Gives each warning once. Only rank 0 runs these checks."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._given: set[str] = set()
        self._last_count: int | None = None
        self._last_state: Any = None  # The state without its tensors, as steps() has left it.

    def check_step(self, records: NDArray[Any], has_gradients: bool) -> None:
        """`records` are the reports of the ranks that hold shards."""
        modes = records["in_eval_mode"]
        if modes.max() != modes.min():
            ranks = (modes != modes.min()).nonzero()[0].tolist()
            self._warn_once(
                "mode",
                f"in step {self._state.step} more of the model is in eval mode on "
                f"{name_ranks(ranks)} than on the others; call model.train() after an evaluation",
            )
        if not has_gradients:
            self._warn_once(
                "gradients",
                f"no parameter has a gradient in step {self._state.step}; is the loss detached?",
            )

    def check_start(self, count: int) -> None:
        if count == self._last_count:
            self._warn_once(
                "count",
                f"steps({count}) runs no step, since the job is there already; it takes the step "
                "to end at, not a number of further steps",
            )
        if self._state.step == self._last_count and self._last_state != self._state.capture().note:
            self._warn_once(
                "state",
                "the optimiser or `state` has changed between two calls of steps(). Newcomers and "
                "resumed jobs run that code again, so move it into the loop",
            )

    def note_end(self, count: int) -> None:
        self._last_count, self._last_state = count, self._state.capture().note

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warn(text)
