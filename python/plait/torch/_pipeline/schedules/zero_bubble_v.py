"""After ZB-V, of Qi and others, "Zero Bubble Pipeline Parallelism" (2024)."""

from plait.torch._pipeline.schedules.schedule import Schedule


class ZeroBubbleV(Schedule):
    """The stages go down the ranks and up again, so that rank 0 has the first and the last.

    A rank's early stage holds its activations long and its late one briefly, so all ranks need the
    same memory, that of the first under 1F1B.
    """

    name = "zero-bubble-v"
    stages_per_rank = 2
    splits_backward = True

    def rank_of(self, stage: int, ranks: int) -> int:
        return min(stage, 2 * ranks - 1 - stage)

    def max_in_flight(self, stage: int, ranks: int, stages: int) -> int:
        return stages - stage - (stage < ranks)

    def priority(self, kind: str, stage: int, ranks: int, stages: int) -> int:
        """Only the late stage puts its weights passes off.

        The early stage's follow its backward passes at once. So the order is as good for stage 0,
        which has no inputs' gradients to send and does both in one pass.
        """
        late = {"forward": 5, "backward": 1, "weights": 0}
        early = {"forward": 4, "backward": 3, "weights": 2}
        return (early if stage < ranks else late)[kind]
