"""What a schedule decides: where each stage is, and in which order a rank does its passes."""

from abc import ABC, abstractmethod


class Schedule(ABC):
    """Places stages on ranks, and orders each rank's passes.

    A rank does the pass of the highest priority among those that have their inputs and stay within
    the limits below. That is worked out before the step, as if all passes took equally long, so
    the order never depends on timing.

    Attributes:
        stages_per_rank: How many each rank must hold. None allows any number.
        splits_backward: The "backward" pass gives only the inputs' gradients, and a later "weights"
            pass gives the parameters'.
    """

    __module__ = "plait.torch"

    stages_per_rank: int | None = None
    splits_backward = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def rank_of(self, stage: int, ranks: int) -> int:
        return stage % ranks

    def stages_of(self, rank: int, ranks: int, stages: int) -> list[int]:
        """The stages that `rank` gives to Pipeline, in this order."""
        return [stage for stage in range(stages) if self.rank_of(stage, ranks) == rank]

    @abstractmethod
    def max_in_flight(self, stage: int, ranks: int, stages: int) -> int | None:
        """How many micro-batches may be between the stage's forward and backward pass.

        None allows all.
        """

    def max_held(self, stage: int, ranks: int, stages: int) -> int | None:
        """How many may be between the forward and the weights pass, which frees activations."""
        return self.max_in_flight(stage, ranks, stages)

    def priority(self, kind: str, stage: int, ranks: int, stages: int) -> int:
        """By default "forward", "backward" and then "weights", and in each kind later stages."""
        return {"forward": stages, "backward": 0, "weights": -stages}[kind] + stage
