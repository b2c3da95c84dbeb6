"""Pipeline-parallel training on plait.pipeline's actors."""

from plait.torch._pipeline.pipeline import Pipeline
from plait.torch._pipeline.schedules import Schedule
from plait.torch._pipeline.split import split_sequential
from plait.torch._pipeline.timelines import Timeline

__all__ = ["Pipeline", "Schedule", "Timeline", "split_sequential"]
