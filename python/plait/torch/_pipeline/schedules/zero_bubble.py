"""ZB-H1, of Qi and others, "Zero Bubble Pipeline Parallelism" (2024)."""

from plait.torch._pipeline.schedules.one_f_one_b import OneFOneB


class ZeroBubble(OneFOneB):
    """1F1B whose weights passes wait, to fill the time in which a rank would be idle.

    Every stage may hold as many micro-batches as the first does under 1F1B.
    """

    name = "zero-bubble"
    splits_backward = True

    def max_held(self, stage: int, ranks: int, stages: int) -> int:
        return stages
