"""Lets a test say which line an error must name."""

import re
import sys
from pathlib import Path


def line_marked(mark):
    """The "file:line" in the caller's file that ends with the comment `# <mark>`."""
    file = sys._getframe(1).f_code.co_filename
    lines = Path(file).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))
    return f"{file}:{number}"


def sites_in(text):
    """Each "file:line" that a message names, in order."""
    return re.findall(r" at (\S+:\d+)", str(text))
