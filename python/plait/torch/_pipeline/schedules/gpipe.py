"""GPipe: all forward passes come first."""

from plait.torch._pipeline.schedules.schedule import Schedule


class GPipe(Schedule):
    name = "gpipe"

    def max_in_flight(self, stage: int, ranks: int, stages: int) -> None:
        return None
