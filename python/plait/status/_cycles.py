"""Finds what holds a job up in the graph of its ranks' waits: stragglers, and cycles."""

import graphlib
from collections.abc import Iterable, Mapping

from plait.status._model import Edge, Job, Json

# For each rank, the ranks that it waits for, each with the wait.
_Graph = dict[int, dict[int, Json]]


def _meeting(wait: Json) -> tuple[object, ...] | None:
    """Equal for the members that have entered one collective, sync or forming of a group."""
    is_between_two = wait["call"].startswith(("send", "recv"))
    return None if is_between_two else (wait["group"], wait["subject"], wait["call"])


def _wait_graph(job: Job, delays: Mapping[int, float]) -> _Graph:
    # Members of one collective may list each other, though they wait for one that is absent.
    entered: dict[object, set[int]] = {}
    for rank in job.ranks:
        for meeting in filter(None, map(_meeting, rank.waits)):
            entered.setdefault(meeting, set()).add(rank.rank)
    graph: _Graph = {}
    for rank in job.ranks:
        for wait in reversed(rank.waits):
            # Ranks answer at different times. The waits that began before the first question were
            # all pending at once, which a cycle needs.
            if wait["awaited"] and wait["seconds"] >= delays[rank.rank]:
                absent = set(wait["missing"]) - entered.get(_meeting(wait), set())
                graph.setdefault(rank.rank, {}).update(dict.fromkeys(sorted(absent), wait))
    return graph


def _search(neighbours: Mapping[int, Iterable[int]], start: int) -> dict[int, int]:
    """Each rank that `start` leads to, with the one before it on a shortest path."""
    before: dict[int, int] = {}
    queue = [start]
    for rank in queue:  # A breadth-first search: the queue grows.
        for other in neighbours.get(rank, ()):
            if other not in before:
                before[other] = rank
                queue.append(other)
    return before


def _component(graph: _Graph, rank: int) -> set[int]:
    """The ranks that share a cycle with `rank`: its strongly connected component."""
    reached = _search(graph, rank)
    waiters: dict[int, list[int]] = {}
    for waiter in reached:
        for other in graph.get(waiter, ()):
            waiters.setdefault(other, []).append(waiter)
    return set(_search(waiters, rank))


def _shortest_cycle(graph: _Graph, start: int) -> list[Edge]:
    before = _search(graph, start)
    edges: list[Edge] = []
    while not edges or edges[-1].rank != start:
        awaited = edges[-1].rank if edges else start
        wait = graph[before[awaited]][awaited]
        call = (wait[key] for key in ("call", "subject", "group", "call_site", "seconds"))
        edges.append(Edge(before[awaited], awaited, *call))
    return edges[::-1]


def _rank_on_a_cycle(graph: _Graph) -> int | None:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return int(error.args[1][0])
    return None


def find_holdups(job: Job, delays: Mapping[int, float]) -> None:
    """Sets the job's stragglers, deadlocked ranks and cycles.

    `delays` has, for each rank, the seconds from the first question to that rank's answer. Of the
    cycles that share ranks, it keeps the shortest one through the lowest rank.
    """
    graph = _wait_graph(job, delays)
    on_cycles: set[int] = set()
    while (found := _rank_on_a_cycle(graph)) is not None:
        component = _component(graph, found)
        job.cycles.append(_shortest_cycle(graph, min(component)))
        on_cycles |= component
        graph = {rank: waits for rank, waits in graph.items() if rank not in component}
    job.cycles.sort(key=lambda cycle: cycle[0].rank)
    awaited = {rank.rank: ranks for rank in job.ranks if (ranks := rank.awaited())}
    job.stragglers = sorted(set().union(*awaited.values()) - awaited.keys())
    job.deadlocked = sorted(on_cycles if job.stragglers else awaited)
