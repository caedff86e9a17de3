"""Prints what applying a document would do."""

import json
from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice, takewhile
from operator import eq
from typing import Any

from ..schemas.plan import FieldChange, JobPlan, Plan
from .output import plural

_MAX_VALUE_LENGTH = 200
_MAX_INDEXES_SHOWN = 12
_MAX_DIFF_LINES = 200


def describe_plan(plan: Plan) -> Iterator[str]:
    yield f"{plan.kind} {plan.name}: {'no change' if plan.action == 'none' else plan.action}"
    for change in plan.changes:
        yield from describe_change(change)
    if isinstance(plan, JobPlan) and plan.action != "none":
        effects = {"start": plan.start, "restart": plan.restart, "move": plan.move}
        for verb, indexes in (effects | {"reload": plan.reload, "stop": plan.stop}).items():
            if indexes:
                more = ", ..." if len(indexes) > _MAX_INDEXES_SHOWN else ""
                listed = ", ".join(map(str, indexes[:_MAX_INDEXES_SHOWN])) + more
                yield f"  would {verb} {plural(len(indexes), 'task')}: {listed}"
        for fate in [each for each in plan.tasks if each.deletes_data][:_MAX_INDEXES_SHOWN]:
            yield f"  task {fate.index} {fate.sentence}"
        if plan.action == "update" and not (plan.restart or plan.move):
            yield "  no task restarts"
        yield "  it fits" if plan.fits else f"  it does not fit: {plan.reason}"
    yield from (f"  {each}" for each in plan.notes)


def describe_change(change: FieldChange) -> Iterator[str]:
    before, after = change.before, change.after
    if before is None:
        yield f"  + {change.path}: {_cut(_json(after))}"
    elif after is None:
        yield f"  - {change.path}: {_cut(_json(before))}"
    elif max(len(_lines(before)), len(_lines(after))) > 1:
        yield f"  ~ {change.path}:"
        yield from (f"      {line}" for line in _line_diff(_lines(before), _lines(after)))
    else:
        old, new = _from_first_difference(_json(before), _json(after))
        yield f"  ~ {change.path}: {old} -> {new}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _lines(value: Any) -> list[str]:
    """A text has its own lines, and a list that is too long for one has a line for each item."""
    if isinstance(value, str) and "\n" in value.rstrip("\n"):
        *whole, last = value.split("\n")
        return whole + [f"{last} (no line break at the end)"] * bool(last)
    if isinstance(value, list) and len(_json(value)) > _MAX_VALUE_LENGTH:
        return [line for item in value for line in _lines(item)]
    return [_json(value)]


def _line_diff(old: list[str], new: list[str]) -> Iterator[str]:
    lines = islice(unified_diff(old, new, n=2, lineterm=""), 2, None)
    for line in islice(lines, _MAX_DIFF_LINES):
        # A long line is cut only if it is context, so that no change is hidden.
        yield _cut(line) if line.startswith(" ") else line
    if rest := sum(1 for _ in lines):
        yield f"... and {plural(rest, 'more line')} (see --json)"


def _from_first_difference(old: str, new: str) -> tuple[str, str]:
    same = sum(1 for _ in takewhile(bool, map(eq, old, new)))
    if max(len(old), len(new)) > _MAX_VALUE_LENGTH and same > _MAX_VALUE_LENGTH // 2:
        start = same - _MAX_VALUE_LENGTH // 4
        old, new = f"...{old[start:]}", f"...{new[start:]}"
    return _cut(old), _cut(new)


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}... (see --json)"
