"""The one small all_gather of a step, which comes before the gradients."""

from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait._errors import ArgumentError
from plait.torch._elastic.plan import Plan
from plait.torch._elastic.shards import NO_COUNT, ShardResults


class ReportKind(IntEnum):
    """Where in the loop a rank is. All kinds have one layout, so the calls always pair up."""

    BACKWARD = 0
    SKIPPED = 1  # The loop's body has ended without backward().
    END = 2  # steps() is about to end.


@lru_cache(maxsize=8)
def record_type(most_shards: int, parameters: int, buffers: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("step", "<i8"),
            ("seconds", "<f8"),
            ("losses", "<f8", (most_shards, 2)),
            ("checksum", "<u4"),
            ("in_eval_mode", "<u4"),  # How many modules are.
            ("kind", "u1"),
            ("failed", "?"),
            ("leaves", "?"),
            ("newcomers_wait", "?"),
            ("used", "?", (parameters,)),
            ("changed", "?", (buffers,)),
        ]
    )


def enter_results(record: NDArray[Any], results: ShardResults) -> None:
    record["failed"] = results.error is not None
    if results.losses:
        record["losses"][0, : len(results.losses)] = results.losses
    record["used"][0, [index for partial in results.partials for index in partial]] = True
    record["changed"][0, list(results.buffers)] = True


def flagged(records: NDArray[Any], field: str) -> list[int]:
    """The indices at which any rank has set this array of flags."""
    indices: list[int] = np.flatnonzero(records[field].any(axis=0)).tolist()
    return indices


def mean_loss(records: NDArray[Any], plan: Plan) -> tuple[float, float]:
    """The mean, and what the sum of the gradients must still be divided by."""
    rows = zip(records["losses"].tolist(), plan.held, strict=True)
    pairs = [pair for row, held in rows for pair in row[: len(held)]]
    total = count = 0.0
    for shard, (shard_loss, shard_count) in enumerate(pairs):
        if (shard_count == NO_COUNT) != (pairs[0][1] == NO_COUNT):
            raise ArgumentError(
                f"plait: the loss must return (sum, count) for all shards or for none, but shards "
                f"0 and {shard} differ"
            )
        total += shard_loss
        count += shard_count
    if pairs[0][1] == NO_COUNT:
        return total / len(pairs), 1.0
    return total / (count or 1.0), count or 1.0
