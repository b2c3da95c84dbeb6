"""Data-parallel training that loses and gains ranks, and changes no bit."""

from plait.torch._elastic.events import ElasticEvent
from plait.torch._elastic.trainer import Elastic

__all__ = ["Elastic", "ElasticEvent"]
