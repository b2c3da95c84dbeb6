"""The sections that time the C++ API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.job import Case, is_oversubscribed
from harness.rows import Row, Times, speed_ups
from harness.session import KIB, MIB, MPIS, SIZES, Session
from plait.bench._plan import OPS

_ALL_REDUCE_TARGETS = dict(zip(SIZES, (1 / 1.2, 1 / 1.2, 1.3, 2, 1.8, 1.6), strict=True))
_SHARED_TARGETS = {MIB: 3, 25 * MIB: 3}

Cell = tuple[str, int, int]  # Operation, ranks and size.


def _against_mpi(
    session: Session, ops: Sequence[str], rank_counts: Sequence[int], plait_mode: str = "plain"
) -> Iterator[tuple[Cell, Times]]:
    for ranks in session.ranks or rank_counts:
        # MPICH spins whatever the load, and then takes milliseconds for any call.
        peers = ["openmpi"] if is_oversubscribed(ranks) else MPIS
        with session.jobs(["plait", *peers], ranks) as jobs:
            for op, size in session.cells(ops, SIZES):
                contenders = {
                    name: (job, Case(op, size, mode=plait_mode if name == "plait" else "plain"))
                    for name, job in jobs.items()
                }
                yield (op, ranks, size), session.time_in_turns(contenders)


def _mpi_row(cell: Cell, times: Times, target: float | None) -> Row:
    return Row(*cell, speed_ups(times, "plait", MPIS), at_least=target, round_seconds=times)


def _plain_row(cell: Cell, times: Times) -> Row:
    op, ranks, size = cell
    if op != "all_reduce":
        return _mpi_row(cell, times, 1 if size >= MIB else None)
    return _mpi_row(cell, times, _ALL_REDUCE_TARGETS.get(size) if ranks == 2 else 1)


def two_ranks(session: Session) -> Iterator[Row]:
    for cell, times in _against_mpi(session, OPS, [2]):
        yield _plain_row(cell, times)


def many_ranks(session: Session) -> Iterator[Row]:
    for cell, times in _against_mpi(session, ["all_reduce"], [4, 8]):
        yield _plain_row(cell, times)


def shared_buffers(session: Session) -> Iterator[Row]:
    for cell, times in _against_mpi(session, ["all_reduce"], [2], plait_mode="shared"):
        has_target = cell[:2] == ("all_reduce", 2)
        yield _mpi_row(cell, times, _SHARED_TARGETS.get(cell[2]) if has_target else None)


def _against_itself(
    session: Session, sizes: Sequence[int], variants: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[Cell, Times]]:
    for ranks in session.ranks or [2]:
        with session.jobs(["plait"], ranks) as jobs:
            for job in jobs.values():
                for op, size in session.cells(["all_reduce"], sizes):
                    cases = {name: (job, Case(op, size, **how)) for name, how in variants.items()}
                    yield (op, ranks, size), session.time_in_turns(cases)


def bfloat16(session: Session) -> Iterator[Row]:
    variants = {dtype: {"dtype": dtype} for dtype in ("bfloat16", "float32")}
    for cell, times in _against_itself(session, SIZES[2:], variants):
        ratios = speed_ups(times, "bfloat16", ["float32"])
        yield Row(*cell, ratios, at_least=0.8, round_seconds=times)


def keyed(session: Session) -> Iterator[Row]:
    variants = {mode: {"mode": mode} for mode in ("keyed", "plain")}
    for cell, times in _against_itself(session, (8, 4 * KIB, 64 * KIB), variants):
        pairs = zip(times["keyed"], times["plain"], strict=True)
        yield Row(*cell, [(a - b) * 1e6 for a, b in pairs], at_most=2, round_seconds=times)


def subgroup(session: Session) -> Iterator[Row]:
    for ranks in session.ranks or [2, 8]:
        with session.jobs(["plait", "openmpi"], ranks) as jobs:
            times = session.time_in_turns(
                {name: (job, Case("subgroup", 0)) for name, job in jobs.items()}
            )
        milliseconds = [seconds * 1e3 for seconds in times.get("plait", [])]
        yield Row("subgroup", ranks, 0, milliseconds, at_most=5, round_seconds=times)
