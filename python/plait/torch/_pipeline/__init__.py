"""Pipeline-parallel training on plait.pipeline's actors."""

from plait.torch._pipeline.pipeline import Pipeline
from plait.torch._pipeline.schedules import Schedule
from plait.torch._pipeline.split import split_sequential

__all__ = ["Pipeline", "Schedule", "split_sequential"]
