"""The manual's pages and the code blocks in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^ *```(\S*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def code_block(page, phrase):
    """The text of the one block on docs/`page` that contains `phrase`."""
    blocks = BLOCK.findall((ROOT / "docs" / page).read_text())
    [text] = [text for _, text in blocks if phrase in text]
    return textwrap.dedent(text)
