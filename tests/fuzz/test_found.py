"""The inputs in `found/` once broke a parser. Each file's name begins with its target's."""

from pathlib import Path

import pytest

from fuzz import targets


@pytest.mark.parametrize("target", targets.TARGETS)
def test_the_first_inputs_and_what_the_fuzzer_found_are_read_or_refused(target):
    found = Path(__file__).parent.glob(f"found/{target.__name__}-*")
    for data in [*targets.TARGETS[target], *(path.read_bytes() for path in found)]:
        target(data)
