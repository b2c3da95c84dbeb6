"""The Plait groups of a Pipeline: one for each replica's stages, one for each stage's copies."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from plait import _core
from plait.torch._pipeline.agreement import gather


class PipelineGroups:
    """Splits a group whose ranks are `replica * ranks_per_replica + position`, and owns the parts.

    Attributes:
        stages: The ranks of this replica.
        replicas: The ranks that hold this rank's stages and have other batches; or None.
        tensor: Those that hold them and have the same batch, under tensor parallelism; or None.
        global_ranks: If stages are sharded, torch's number for each member of `stages`.
    """

    def __init__(self, group: _core.Group, replicas: int) -> None:
        replica, position = divmod(group.rank, group.size // replicas)
        # Open groups of one name must have the same members, also those of another Pipeline.
        out_of = f" of {replicas}" if replicas > 1 else ""
        self.stages = group.split(replica, name=f"pipeline replica {replica}{out_of}")
        self._owned = [self.stages]
        self._releases: list[Callable[[], None]] = []
        self.replicas: _core.Group | None = None
        self.tensor: _core.Group | None = None
        self.global_ranks: dict[int, int] = {}
        if replicas > 1:
            name = f"{replicas} replicas of pipeline rank {position}"
            self.replicas = group.split(position, name=name)
            self._owned.append(self.replicas)

    @property
    def copies(self) -> int:
        """How many ranks hold this rank's stages, or parts of them."""
        return math.prod(group.size for group in (self.replicas, self.tensor) if group is not None)

    def dimensions(self) -> list[_core.Group]:
        """`stages`, then the groups of its copies. A round on each in turn reaches every rank."""
        return [group for group in (self.stages, self.tensor, self.replicas) if group is not None]

    def combine(self, value: Any, merge: Callable[[list[Any]], Any]) -> Any:
        """Merges the values of all ranks of all copies, in rounds. Each gets the same result."""
        for group in self.dimensions():
            value = merge(gather(group, value))
        return value

    def adopt(self, group: _core.Group, release: Callable[[], None]) -> _core.Group:
        group.timeout = self.stages.timeout
        self._owned.append(group)
        self._releases.append(release)
        return group

    def subgroup(self, positions: list[int], name: str) -> _core.Group:
        self._owned.append(self.stages.subgroup(positions, name=name))
        return self._owned[-1]

    def using_timeout(self, timeout: float | None) -> AbstractContextManager[None]:
        """Sets `timeout` on all the groups for the block, unless it is None."""
        return nullcontext() if timeout is None else self._using_timeout(timeout)

    @contextmanager
    def _using_timeout(self, timeout: float) -> Iterator[None]:
        usual = self.stages.timeout
        try:
            for group in self._owned:
                group.timeout = timeout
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
        for release in self._releases:
            release()
