"""The parts of bench/run.py."""


class BenchError(Exception):
    """Ends the run with a message and no traceback."""


class SkipSectionError(Exception):
    """Skips one section. Its message says what is missing and how to provide it."""
