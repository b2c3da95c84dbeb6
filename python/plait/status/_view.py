"""Renders what `plait status` has found: a table of each job, its cycles and its stacks."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from plait._text import printable
from plait.status._model import Edge, Job, Rank
from plait.status._stacks import Stack

_MAX_ROWS = 32  # In a larger job, ranks that do the same share a row.
_MAX_CYCLES = 4


def _plain(text: object, style: str = "") -> Text:
    """Keeps names that users chose from acting as markup or as terminal control codes."""
    return Text(printable(str(text)), style)


def _numbers(ranks: Sequence[int]) -> str:
    """Such as "0-5, 7, 8"."""
    parts = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run
    return ", ".join(parts)


def _ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + _numbers(ranks)


def _call(call: str, subject: str, group: str | None) -> str:
    return ", ".join(filter(None, (call, subject))) + ("" if group is None else f' of "{group}"')


def _activity(rank: Rank) -> tuple[str, str, str]:
    """The rank's current call, where the program made it, and whom it waits for there."""
    if rank.waits:
        wait = rank.waits[0]
        more = f" (and {len(rank.waits) - 1} more)" if len(rank.waits) > 1 else ""
        missing = _ranks(wait["missing"]) if wait["missing"] else ""
        return (
            _call(wait["call"], wait["subject"], wait["group"]) + more,
            wait["call_site"],
            missing,
        )
    errors = [group["error"] for group in rank.groups if group["error"]]
    if errors:
        return errors[0], "", ""
    # Plait counts none on a rank whose collectives go through another backend.
    count = f", after {rank.collectives} collectives" if rank.collectives else ""
    return ("its own code" + count if rank.has_answered and rank.host else ""), "", ""


def _row(ranks: Sequence[Rank]) -> dict[str, object]:
    """The cells for ranks that do the same, by heading."""
    first, hosts = ranks[0], {rank.host for rank in ranks}
    call, call_site, missing = _activity(first)
    return {
        "rank": _numbers([rank.rank for rank in ranks]),
        "role": first.role,
        "host": first.host if len(hosts) == 1 else f"{len(hosts)} hosts",
        "pid": first.pid if first.pid and len(ranks) == 1 else "",
        "state": first.state,
        "in": call,
        "at": call_site,
        "for": f"{max(r.waits[0]['seconds'] for r in ranks):.1f} s" if first.waits else "",
        "waits for": missing,
    }


def _table(job: Job) -> Table:
    stragglers = set(job.stragglers)
    alike: dict[object, list[Rank]] = {}
    for rank in job.ranks:
        doing = (rank.role, rank.state, _activity(rank), rank.rank in stragglers)
        alike.setdefault(doing if len(job.ranks) > _MAX_ROWS else rank.rank, []).append(rank)
    rows = [(_row(ranks), ranks[0].rank in stragglers) for ranks in alike.values()]
    has_sites = any(row["at"] for row, _ in rows)
    headings = [heading for heading in rows[0][0] if heading != "at" or has_sites]
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row, is_straggler in rows:
        table.add_row(*(_plain(row[h]) for h in headings), style="bold" if is_straggler else None)
    return table


def _edge(edge: Edge) -> Text:
    call = _call(edge.call, edge.subject, edge.group)
    site = f", at {edge.call_site}" if edge.call_site else ""
    return _plain(f"  rank {edge.rank} waits for rank {edge.waits_for} in {call}{site}")


def _summary(job: Job) -> Iterator[Text]:
    if unknown := sorted(set(range(job.size)) - {rank.rank for rank in job.ranks}):
        yield Text(f"No rank of this host could ask {_ranks(unknown)}.")
    if job.stragglers:
        yield Text(f"Straggler: {_ranks(job.stragglers)}")
    if job.deadlocked:
        yield Text(f"Waiting for one another: {_ranks(job.deadlocked)}")
    if not job.stragglers and not job.deadlocked:
        yield Text("No rank is held up.")
    for cycle in job.cycles[:_MAX_CYCLES]:
        order = [*(edge.rank for edge in cycle), cycle[0].rank]
        yield Text(f"Cycle: {' -> '.join(map(str, order))}", "bold")
        yield from map(_edge, cycle)
    if len(job.cycles) > _MAX_CYCLES:
        yield Text(f"--json lists all {len(job.cycles)} cycles.")


def _stack(stack: Stack, usual: Stack) -> Iterator[Text]:
    """Marks the frame at which a main thread's stack departs from the `usual` one."""
    thread = "main thread" if stack.main else f'thread "{stack.thread}"'
    yield _plain(f"{_ranks(stack.ranks)}, {thread}:", "bold")
    if stack.note:
        yield _plain(f"  {stack.note}")
    if stack.omitted:
        yield Text(f"  ({stack.omitted} outer frames are left out)")
    may_depart = stack.main and len(stack.ranks) < len(usual.ranks) and bool(usual.frames)
    for depth, frame in enumerate(stack.frames):
        line = f"{frame['file']}:{frame['line']} in {frame['function']}"
        if may_depart and [frame] != usual.frames[depth : depth + 1]:
            may_depart = False
            yield _plain(f"> {line}", "bold")
        else:
            yield _plain(f"  {line}")


def _render_job(job: Job, stacks: Sequence[Stack]) -> Iterator[RenderableType]:
    local = sum(rank.local for rank in job.ranks)
    yield Text(f"Job {job.id[:8]}: {local} of {job.size} ranks are on this host", style="bold")
    yield _table(job)
    yield from _summary(job)
    if stacks:
        usual = [stack for stack in stacks if stack.main][-1]
        for stack in stacks:
            yield Text()
            yield from _stack(stack, usual)
    yield Text()


def render(jobs: Sequence[Job], stacks: Sequence[Sequence[Stack]]) -> RenderableType:
    """`stacks` has a list for each job, which may be empty."""
    if not jobs:
        return Text("No job of yours runs on this host.")
    return Group(*(Group(*_render_job(*each)) for each in zip(jobs, stacks, strict=True)))


def render_saved_trace(job: Job, path: object, problems: Mapping[int, str]) -> RenderableType:
    lines = [f"Wrote the trace of {job.size - len(problems)} of {job.size} ranks to {path}"]
    for problem in sorted(set(problems.values())):
        ranks = sorted(rank for rank in problems if problems[rank] == problem)
        lines.append(f"Missing or incomplete: {_ranks(ranks)} ({problem})")
    return Group(*map(_plain, lines))
