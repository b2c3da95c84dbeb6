"""A training step as a timeline of ranks: its record, its plan, and their table and picture."""

from plait.torch._pipeline.timelines.recorder import Recorder
from plait.torch._pipeline.timelines.timeline import Timeline

__all__ = ["Recorder", "Timeline"]
