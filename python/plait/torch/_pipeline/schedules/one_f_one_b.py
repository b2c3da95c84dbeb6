"""1F1B: once the pipeline is full, each stage takes turns between forward and backward passes."""

from plait.torch._pipeline.schedules.schedule import Schedule


class OneFOneB(Schedule):
    """One micro-batch for each stage from here to the last keeps them all busy."""

    name = "1f1b"
    stages_per_rank = 1

    def max_in_flight(self, stage: int, ranks: int, stages: int) -> int:
        return stages - stage


class Interleaved(Schedule):
    """With several stages a rank, twice as many micro-batches as ranks do nearly as well."""

    name = "interleaved"

    def max_in_flight(self, stage: int, ranks: int, stages: int) -> int:
        return min(stages - stage, 2 * ranks)
