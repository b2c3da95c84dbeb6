"""Prepares users' text for a terminal."""


def printable(text: str) -> str:
    """`text` with Python's escapes in place of control codes and other unprintable characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
