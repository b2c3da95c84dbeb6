"""After ZB-H1, of Qi and others, "Zero Bubble Pipeline Parallelism" (2024)."""

from plait.torch._pipeline.schedules.schedule import Schedule


class ZeroBubble(Schedule):
    """1F1B whose weights passes wait, to fill the time in which a rank would be idle.

    Stages hold one micro-batch more than in ZB-H1. With no idle time left, a slow pass on any rank
    would otherwise hold up all the others.
    """

    name = "zero-bubble"
    stages_per_rank = 1
    splits_backward = True

    def max_in_flight(self, stage: int, ranks: int, stages: int) -> int:
        return stages - stage + (stage < stages - 1)

    def max_held(self, stage: int, ranks: int, stages: int) -> int:
        return stages + (stages > 1)
