"""Counting JSON's values without parsing it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opentwine.formats.json_size import MAX_DIGITS, ValueCounter
from opentwine.schemas.errors import BadInput

texts = st.text('\\",[{a\0', max_size=6)
values = st.recursive(
    texts | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def members(value):
    """An empty list or object counts as if it had one member."""
    if not isinstance(value, dict | list):
        return 0
    inner = value.values() if isinstance(value, dict) else value
    return max(len(inner), 1) + sum(map(members, inner))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(values, st.integers(1, 7))
def test_the_count_ignores_strings_wherever_the_text_is_cut(value, size):
    text, counter = json.dumps(value).encode(), ValueCounter()
    for start in range(0, len(text), size):
        counter.add(text[start : start + size])
    assert counter.values == members(value)


@pytest.mark.parametrize("size", [1, 60, 1000])
def test_a_long_number_is_refused_wherever_the_text_is_cut(size):
    longest, counter = 10**MAX_DIGITS - 1, ValueCounter()

    def add(value):
        text = json.dumps(value).encode()
        for start in range(0, len(text), size):
            counter.add(text[start : start + size])

    add([longest, longest, "7" * 500])
    with pytest.raises(BadInput, match="more than 100 digits"):
        add([longest + 1])
