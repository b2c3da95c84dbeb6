"""How the ranks of a Pipeline compare their calls, and exchange small values as JSON."""

import json
from typing import Any

from plait import _core
from plait._errors import Error
from plait.pipeline import NodeError


def require_agreement(
    group: _core.Group, subject: str, opinion: str, attachment: Any = None
) -> list[Any]:
    """Raises MismatchError unless all members' opinions are equal. Returns their attachments."""
    opinion = opinion.encode(errors="backslashreplace").decode()
    texts = group._require_agreement(subject, opinion, json.dumps(attachment))
    return [json.loads(text) for text in texts]


def gather(group: _core.Group, value: Any) -> list[Any]:
    """Each member's value, which must be one that JSON can hold."""
    return require_agreement(group, "the order of a Pipeline's calls", "", value)


def first_failure(group: _core.Group, own: list[Any] | None) -> Error | None:
    """The error of the first member that has one. One that breaks the pipeline goes first.

    `own` has the arguments of a NodeError. A node of None stands for an error of that worse kind.
    """
    failures = [each for each in gather(group, own) if each]
    if not failures:
        return None
    text, ranks, node = min(failures, key=lambda failure: failure[2] is not None)
    return Error(text, ranks) if node is None else NodeError(text, ranks, node)
