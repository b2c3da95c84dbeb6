"""How long to wait for a rank before it is dropped, judged by the job's own steps."""

import time
from collections import deque

FLOOR = 2.0  # Seconds.
FLOOR_WITHOUT_RETURN = 30.0  # In a job that takes no newcomers, a rank is dropped for good.
WARM_UP_FLOOR = 20.0
_MULTIPLE = 3
_RECENT_STEPS = 200
_HALF_LIFE_STEPS = 10_000  # A raised timeout halves after so many steps that did not need it.
_SLOWEST_BYTES_PER_SECOND = 1e6


def transfer_time(size: int) -> float:
    """Seconds within which any working link or disk moves `size` bytes."""
    return size / _SLOWEST_BYTES_PER_SECOND


class AdaptiveTimeouts:
    """Timeouts that follow the recent steps, and rise when a rank was dropped but has returned.

    A step's time is that of its slowest rank, without any waiting for peers.

    Attributes:
        limit: The group's own timeout. No other timeout is longer.
        sum_time: How long the last sum of gradients took.
    """

    def __init__(self, limit: float, ranks_can_return: bool) -> None:
        self.limit = limit
        self.sum_time = 0.0
        self._ranks_can_return = ranks_can_return
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._last = 0.0
        self._longest_warm_up = 0.0
        self._warm_up_steps = 3
        self._raised = 0.0
        self._steps_since_needed = 0
        self._busy_since = time.monotonic()

    @property
    def has_history(self) -> bool:
        return self._last > 0

    @property
    def is_warming_up(self) -> bool:
        return self._warm_up_steps > 0

    def start_work(self) -> None:
        self._busy_since = time.monotonic()

    def busy_time(self) -> float:
        return time.monotonic() - self._busy_since

    def for_step(self, own_time: float = 0.0, load: float = 1.0) -> float:
        """Seconds to wait for peers that have `load` times their usual work."""
        floor = FLOOR if self._ranks_can_return else FLOOR_WITHOUT_RETURN
        usual = _MULTIPLE * max(own_time, load * self._longest())
        warm_up = self.for_warm_up() if self.is_warming_up else 0.0
        return min(self.limit, max(floor, usual, warm_up, self._raised))

    def for_warm_up(self) -> float:
        """Seconds to wait for a rank that may still be loading or compiling."""
        if not self._ranks_can_return:
            return self.limit
        longest = max(self._longest_warm_up, self._longest())
        return min(self.limit, max(WARM_UP_FLOOR, _MULTIPLE * longest, self._raised))

    def expect_warm_up(self, steps: int) -> None:
        self._warm_up_steps = max(self._warm_up_steps, steps)

    def record_step(self, seconds: float) -> None:
        self._last = seconds
        if self.is_warming_up:
            self._warm_up_steps -= 1
            self._longest_warm_up = max(self._longest_warm_up, seconds)
        else:
            self._recent.append(seconds)
        was_needed = _MULTIPLE * seconds > self._raised
        self._steps_since_needed = 0 if was_needed else self._steps_since_needed + 1
        if self._steps_since_needed == _HALF_LIFE_STEPS:
            self._raised, self._steps_since_needed = self._raised / 2, 0

    def record_being_dropped(self) -> None:
        """The job adopts the longer timeout when this rank returns.

        It at most doubles, so that one long freeze does not make the job wait as long for the next.
        """
        self._raised = max(self._raised, min(2 * self.for_step(), 1.5 * self.busy_time()))

    def summary(self) -> tuple[float, float, float]:
        return self._last, self._longest_warm_up, self._raised

    def merge(self, last: float, longest_warm_up: float, raised: float) -> None:
        """Takes in the largest of the members' summaries."""
        self._last = max(self._last, last)
        self._longest_warm_up = max(self._longest_warm_up, longest_warm_up)
        if raised > self._raised:
            self._raised, self._steps_since_needed = raised, 0

    def _longest(self) -> float:
        return max(self._last, max(self._recent, default=0.0))
