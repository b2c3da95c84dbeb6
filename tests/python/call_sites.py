"""Lets a test say which line an error must name."""

import inspect
import re
import sys


def line_marked(mark, within=None):
    """The "file:line" that ends with `# <mark>`, in the function `within` or the caller's file."""
    within = within or sys.modules[sys._getframe(1).f_globals["__name__"]]
    lines, first = inspect.getsourcelines(within)  # `first` is 0 for a module.
    (number,) = (n for n, line in enumerate(lines, first or 1) if line.endswith(f"  # {mark}\n"))
    return f"{inspect.getsourcefile(within)}:{number}"


def sites_in(text):
    """Each "file:line" that a message names, in order."""
    return re.findall(r" at (\S+:\d+)", str(text))
