"""Data-parallel training whose result stays the same, bit for bit, as ranks leave and join."""

from plait.torch._elastic.events import ElasticEvent
from plait.torch._elastic.trainer import Elastic

__all__ = ["Elastic", "ElasticEvent"]
