"""`plait status --stacks`: asks the ranks for their Python stacks, and groups equal ones."""

from dataclasses import dataclass, field
from typing import Any

from plait.status._connection import Question, Topic, ask
from plait.status._model import Job, Json, has_fields


@dataclass
class Stack:
    """A stack, and the ranks that have it. Without frames, the note says why they have none."""

    main: bool  # It is the main thread's. Each rank is in exactly one such group.
    thread: str  # The thread's name on the first of the ranks.
    frames: list[Json]  # Outermost first, as in a traceback.
    omitted: int  # How many outer frames did not fit.
    note: str
    ranks: list[int] = field(default_factory=list)


def _is_thread(thread: Any) -> bool:
    return has_fields(thread, name=str, frames=list, omitted=int) and all(
        has_fields(frame, file=str, line=int, function=str) for frame in thread["frames"]
    )


def _only_note(note: str) -> list[Stack]:
    return [Stack(main=True, thread="", frames=[], omitted=0, note=note)]


def _stacks_in(answer: Json) -> list[Stack]:
    if not has_fields(answer, note=str, threads=list) or not all(
        map(_is_thread, answer["threads"])
    ):
        return _only_note(f"No stack: {answer.get('error', 'no answer')}.")
    note = answer["note"]
    return [
        Stack(i == 0, thread["name"], thread["frames"][::-1], thread["omitted"], "" if i else note)
        for i, thread in enumerate(answer["threads"])
    ] or _only_note(note or "No thread runs Python code.")


def query_stacks(job: Job) -> list[Stack]:
    """The main threads' stacks and then the others', each with the rarest first."""
    asked = [rank.rank for rank in job.ranks if rank.has_answered]
    answers = {answer.rank: answer.content for answer in ask(job, Question(Topic.STACKS), asked)}
    groups: dict[object, Stack] = {}
    for rank in job.ranks:
        if rank.has_answered:
            stacks = _stacks_in(answers.get(rank.rank, {}))
        else:
            stacks = _only_note(f"No stack: {rank.state}.")
        for stack in stacks:
            places = tuple((each["file"], each["line"], each["function"]) for each in stack.frames)
            ranks = groups.setdefault((stack.main, places, stack.note), stack).ranks
            if rank.rank not in ranks[-1:]:  # Several of its threads may have this stack.
                ranks.append(rank.rank)
    return sorted(groups.values(), key=lambda stack: (not stack.main, len(stack.ranks)))
