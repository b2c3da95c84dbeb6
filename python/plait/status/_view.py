"""Renders the jobs of `plait status` as tables."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from plait.status._query import Job, Rank


def _plain(text: object) -> Text:
    """Keeps names that users chose from acting as markup or as terminal control codes."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)))


def _ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))


def _activity(rank: Rank) -> tuple[str, str, str]:
    """The rank's current call, how long it has waited there, and for whom."""
    if rank.waits:
        wait = rank.waits[0]
        what = ", ".join(filter(None, (wait["call"], wait["subject"])))
        group = "" if wait["group"] is None else f' of "{wait["group"]}"'
        more = f" (and {len(rank.waits) - 1} more)" if len(rank.waits) > 1 else ""
        missing = _ranks(wait["missing"]) if wait["missing"] else ""
        return what + group + more, f"{wait['seconds']:.1f} s", missing
    errors = [group["error"] for group in rank.groups if group["error"]]
    if errors:
        return errors[0], "", ""
    return (f"its own code, after {rank.collectives} collectives" if rank.groups else ""), "", ""


def _render_job(job: Job) -> RenderableType:
    title = f"Job {job.id[:8]}: {len(job.ranks)} of {job.size} ranks are on this host"
    headings = ("rank", "role", "host", "pid", "state", "in", "for", "waits for")
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    for rank in job.ranks:
        cells = (rank.rank, rank.role, rank.host, rank.pid or "", rank.state, *_activity(rank))
        table.add_row(*map(_plain, cells), style="bold" if rank.rank in job.stragglers else None)
    summary = "No rank is held up."
    if job.stragglers:
        summary = f"Straggler: {_ranks(job.stragglers)}"
    elif job.deadlocked:
        summary = f"Waiting for one another: {_ranks(job.deadlocked)}"
    return Group(Text(title, style="bold"), table, Text(summary + "\n"))


def render(jobs: Sequence[Job]) -> RenderableType:
    if not jobs:
        return Text("No job of yours runs on this host.")
    return Group(*map(_render_job, jobs))
