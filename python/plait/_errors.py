"""The errors that Plait raises."""

from collections.abc import Iterable, Sequence


class Error(RuntimeError):
    """The base of Plait's errors. Raised as it is when the system refuses a resource.

    Attributes:
        ranks: The ranks that died, left or were late, as ranks of the world. Empty if none is to
            blame.
    """

    __module__ = "plait"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class ArgumentError(Error, ValueError):
    """This rank passed a wrong argument or setting. The group stays usable."""

    __module__ = "plait"


class MismatchError(Error):
    """Ranks disagree on a call, or one refused it. Outputs are untouched; the group is usable."""

    __module__ = "plait"


class PeerError(Error):
    """A rank that the call needs has died, left or given up. The group is broken until shrink()."""

    __module__ = "plait"


class TimeoutError(Error):  # noqa: A001
    """The call's deadline passed. The group is broken until shrink()."""

    __module__ = "plait"


class CancelledError(Error):
    """This rank cancelled the call, or aborted or closed its group."""

    __module__ = "plait"


class InstructionError(Error):
    """An instruction failed. What it raised is the __cause__, if it ran in this process.

    Attributes:
        instruction: Its name.
        ranks: Where instructions failed, if this comes from cluster_sync() or a Future.
    """

    __module__ = "plait"

    instruction: str = ""


class TaskError(Error):
    """Tasks of a pool failed. All the others have run.

    Attributes:
        failures: The index and the exception of each, by ascending index.
    """

    __module__ = "plait"

    failures: Sequence[tuple[int, BaseException]] = ()


def quote(error: BaseException) -> str:
    """The error within another message: Plait's without its prefix, others with their type."""
    if isinstance(error, Error):
        return str(error).removeprefix("plait: ")
    return f"{type(error).__name__}: {error}"


def summarize(error: BaseException) -> str:
    """One line on what a task or an instruction raised, and where."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    frame = error.__traceback__
    if frame is None:
        return text
    while frame.tb_next is not None:
        frame = frame.tb_next
    return f"{text} ({frame.tb_frame.f_code.co_filename}:{frame.tb_lineno})"
