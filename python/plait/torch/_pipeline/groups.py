"""Lays the ranks of a pipeline out as replicas of stages."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from plait import _core


def gather_json(group: _core.Group, value: Any) -> list[Any]:
    """Every member's value."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = np.empty(group.size, np.int64)
    group.all_gather(sizes, np.array([own.size], np.int64))
    texts = [np.empty(size, np.uint8) for size in sizes]
    group.all_gather(texts, own)
    return [json.loads(text.tobytes()) for text in texts]


class Grid:
    """Rank `replica * ranks_per_replica + position` of the group. It owns the groups it forms.

    Attributes:
        stages: The ranks of this replica.
        replicas: The ranks that hold this rank's stages; None if it is alone.
    """

    def __init__(self, group: _core.Group, replicas: int) -> None:
        replica, position = divmod(group.rank, group.size // replicas)
        self.stages = group.split(replica, name=f"pipeline replica {replica}")
        self._groups = [self.stages]
        self.replicas = None
        if replicas > 1:
            name = f"replicas of pipeline rank {position}"
            self.replicas = group.split(position, name=name)
            self._groups.append(self.replicas)

    def subgroup(self, positions: list[int], name: str) -> _core.Group:
        self._groups.append(self.stages.subgroup(positions, name=name))
        return self._groups[-1]

    @contextmanager
    def bounded_by(self, timeout: float | None) -> Iterator[None]:
        """Gives the calls on all its groups that timeout, if any."""
        usual = self.stages.timeout
        try:
            for group in self._groups:
                group.timeout = usual if timeout is None else timeout
            yield
        finally:
            for group in self._groups:
                group.timeout = usual

    def abort(self) -> None:
        for group in self._groups:
            group.abort()

    def close(self) -> None:
        for group in self._groups:
            group.close()
