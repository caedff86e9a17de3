"""Reads the examples in the README and the manual, so that tests can run them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """The text of each code block in that language. `page` is relative to the checkout."""
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.finditer(rf"(?ms)^ *```{language}\n(.*?)^ *```", text)
    return [textwrap.dedent(block[1]) for block in found]


def block_with(words, page, language="python"):
    [block] = [block for block in blocks(page, language) if words in block]
    return block


def run_block(words, page, **names):
    """Runs the Python block that has these words, and returns the names that it defined."""
    exec(block_with(words, page), names)
    return names
