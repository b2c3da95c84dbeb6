"""The fixed binary tree over a step's shards, and which rank holds which part of it.

A node is a range of shards, and its children are its two halves. The tree depends only on the
number of shards, so a sum in its order has the same bits whoever computes the parts.
"""

from collections.abc import Callable, Container
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def fold(
    node: range, value_of: Callable[[range], T], add: Callable[[T, T], T], known: Container[range]
) -> T:
    """The sum of `node`. It calls `value_of` from left to right, for leaves and `known` nodes.

    At most one partial sum is alive for each level of the tree.
    """
    if len(node) == 1 or node in known:
        return value_of(node)
    left, right = halves(node)
    return add(fold(left, value_of, add, known), fold(right, value_of, add, known))


class Plan:
    """Gives each rank a contiguous range of shards. Rank 0 has shard 0.

    Attributes:
        held: Each rank's shards. Ranks beyond the number of shards have none.
        subtrees: For each rank, the largest nodes within its range, from left to right.
        is_level: The ranks hold exactly the nodes of one level of the tree.
    """

    def __init__(self, shards: int, size: int) -> None:
        workers = min(shards, size)
        # Rounding up, as halves() does, gives each of two ranks exactly one subtree.
        starts = [min(shards, -(-rank * shards // workers)) for rank in range(size + 1)]
        self.root = range(shards)
        self.held = [range(starts[rank], starts[rank + 1]) for rank in range(size)]
        self.subtrees = [_cover(self.root, held) for held in self.held]
        level = [self.root]
        while len(level) < workers:
            level = [half for node in level for half in halves(node)]
        self.is_level = size <= shards and level == self.held


@lru_cache(maxsize=8)
def plan_for(shards: int, size: int) -> Plan:
    return Plan(shards, size)


def _cover(node: range, held: range) -> list[range]:
    if not held or node.stop <= held.start or held.stop <= node.start:
        return []
    if held.start <= node.start and node.stop <= held.stop:
        return [node]
    left, right = halves(node)
    return _cover(left, held) + _cover(right, held)
