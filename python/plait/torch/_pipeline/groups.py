"""The Plait groups of a Pipeline: one for each replica's stages, one for each stage's copies."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from plait import _core


def require_agreement(
    group: _core.Group, subject: str, opinion: str, attachment: Any = None
) -> list[Any]:
    """Raises MismatchError unless all members' opinions are equal. Returns their attachments."""
    opinion = opinion.encode(errors="backslashreplace").decode()
    texts = group._require_agreement(subject, opinion, json.dumps(attachment))
    return [json.loads(text) for text in texts]


class PipelineGroups:
    """Splits a group whose ranks are `replica * ranks_per_replica + position`, and owns the parts.

    Attributes:
        stages: The ranks of this replica.
        replicas: The ranks that hold this rank's stages; None if it is alone.
    """

    def __init__(self, group: _core.Group, replicas: int) -> None:
        replica, position = divmod(group.rank, group.size // replicas)
        self.stages = group.split(replica, name=f"pipeline replica {replica}")
        self._owned = [self.stages]
        self.replicas = None
        if replicas > 1:
            name = f"replicas of pipeline rank {position}"
            self.replicas = group.split(position, name=name)
            self._owned.append(self.replicas)

    def subgroup(self, positions: list[int], name: str) -> _core.Group:
        self._owned.append(self.stages.subgroup(positions, name=name))
        return self._owned[-1]

    @contextmanager
    def using_timeout(self, timeout: float | None) -> Iterator[None]:
        """Sets `timeout` on all the groups for the block, unless it is None."""
        usual = self.stages.timeout
        try:
            for group in self._owned:
                group.timeout = usual if timeout is None else timeout
            yield
        finally:
            for group in self._owned:
                group.timeout = usual

    def abort(self) -> None:
        for group in self._owned:
            group.abort()

    def close(self) -> None:
        for group in self._owned:
            group.close()
