"""Runs work that may fail on some ranks only, and makes it fail on all."""

from collections.abc import Callable, Sequence
from typing import Any

from plait import _core
from plait._errors import ArgumentError, Error, quote
from plait.torch._pipeline.agreement import require_agreement


class SharedError(Exception):
    """Carries an error that all ranks are raising, which therefore need not break the pipeline."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def together(groups: Sequence[_core.Group], subject: str, work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on every rank, and returns the results from the members of the first group.

    If it raises anywhere, every rank raises SharedError. Ranks that are not in this rank's first
    group are reached through the further ones. The results must be JSON.
    """
    result = cause = None
    failure: list[Any] | None = None
    try:
        result = work()
    except Exception as error:
        cause, own_rank = error, groups[0].members[groups[0].rank]
        failure = [own_rank, isinstance(error, ArgumentError), quote(error)]
    results = None
    for group in groups:
        answers = require_agreement(group, subject, "", [failure, result])
        failure = next((each for each, _ in answers if each), None)
        results, result = results or [each for _, each in answers], None
    if failure:
        rank, is_refusal, text = failure
        kind = ArgumentError if is_refusal else Error
        shared = kind(f"plait: {subject} failed on rank {rank}: {text}", [rank])
        shared.__cause__ = cause
        raise SharedError(shared)
    assert results is not None
    return results
