"""Prints each finding as soon as it is known."""

_SUBJECT_WIDTH = 16


class Report:
    def __init__(self) -> None:
        self._failed: list[str] = []

    def ok(self, subject: str, finding: str) -> None:
        _print("ok", subject, finding)

    def note(self, subject: str, finding: str, fix: str = "") -> None:
        """For what is missing or slow, but optional."""
        _print("note", subject, finding, fix)

    def fail(self, subject: str, finding: str, fix: str = "") -> None:
        """Needs no `fix` for Plait's own errors, whose text includes it."""
        self._failed.append(subject)
        _print("FAIL", subject, finding.removeprefix("plait: "), fix)

    def conclude(self) -> int:
        """Returns the exit status."""
        print(f"\nFailed: {', '.join(self._failed)}." if self._failed else "\nPlait works here.")
        return 1 if self._failed else 0


def _print(verdict: str, subject: str, finding: str, fix: str = "") -> None:
    head = f"{verdict:<5} {subject:<{_SUBJECT_WIDTH}} "
    lines = [*finding.splitlines(), *fix.splitlines()]
    print(head + f"\n{' ' * len(head)}".join(lines), flush=True)
