"""The numbers of a Timeline, from which its table and its picture are made."""

from dataclasses import dataclass

from plait.torch._pipeline.timelines.track import Track


@dataclass(frozen=True, repr=False)
class TimelineData:
    """One training step of one replica.

    Attributes:
        schedule: The schedule's name.
        ranks: The rank of each row, as errors name it.
        stages: The stages of each row.
        planned: The step if messages took no time, and each kind of pass of a stage always took its
            measured mean. Without a measured step, the unit of time is a forward pass.
        held: For each stage, the most micro-batches whose activations it holds at once.
        measured: The step as it ran, in seconds.
        peak_bytes: For each stage, `held` times the activations of its largest micro-batch.
        replica: Which copy of the pipeline this is, if there are several.
        on_gpu: A stage is on a GPU, so some passes are timed only until their kernels are launched.
    """

    schedule: str
    microbatches: int
    ranks: list[int]
    stages: list[list[int]]
    planned: Track
    held: list[int]
    measured: Track | None = None
    peak_bytes: list[int] | None = None
    replica: int | None = None
    on_gpu: bool = False
