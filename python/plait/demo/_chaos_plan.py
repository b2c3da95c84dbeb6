"""Which ranks `plait demo --chaos` kills, and when."""

from dataclasses import dataclass

MIN_STEPS = 20  # For each round.
SHARDS = 6

_MAX_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    victims: tuple[int, ...]
    kill_step: int  # They are killed once this step is done.
    waiting_steps: range  # After these the survivors wait for them, so that every return is seen.


def count_rounds(steps: int) -> int:
    return min(_MAX_ROUNDS, steps // MIN_STEPS)


def plan_rounds(rounds: int, ranks: int, steps: int) -> list[Round]:
    """Rank 0, then rank 1, then two at once if there is a third. One rank always survives."""
    victims = [(0,), (1,), (0, 2) if ranks > 2 else (0,)][:rounds]
    length = steps // max(rounds, 1)
    return [
        Round(each, start + length // 8, range(start + length * 3 // 4, start + length))
        for each, start in zip(victims, range(0, steps, length), strict=False)
    ]
