"""After ZB-V, of Qi and others, "Zero Bubble Pipeline Parallelism" (2024)."""

from plait.torch._pipeline.schedules.schedule import Schedule


class ZeroBubbleV(Schedule):
    """The stages go down the ranks and up again, so that rank 0 has the first and the last.

    A rank's early stage holds its activations long and its late one briefly, so all ranks need the
    same memory.
    """

    name = "zero-bubble-v"
    stages_per_rank = 2
    splits_backward = True

    def rank_of(self, stage: int, ranks: int) -> int:
        return min(stage, 2 * ranks - 1 - stage)

    def max_in_flight(self, stage: int, ranks: int, stages: int) -> int:
        return stages - stage - (stage < ranks)

    def max_held(self, stage: int, ranks: int, stages: int) -> int:
        return self.max_in_flight(stage, ranks, stages) + (stage >= ranks)

    def priority(self, kind: str, stage: int, ranks: int, stages: int) -> int:
        """Only the late stage puts its weights passes off.

        The early stage's follow its backward passes closely. So the order stays good for stage 0,
        which has no inputs' gradients to send and does both in one pass.
        """
        late = {"forward": 5, "backward": 3, "weights": 0}
        early = {"forward": 4, "weights": 2, "backward": 1}
        return (early if stage < ranks else late)[kind]
