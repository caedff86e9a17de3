"""The fields in which two documents differ."""

from collections.abc import Collection
from typing import Any

from ..schemas.plan import FieldChange


def changed_fields(before: Any, after: Any, path: str = "") -> list[FieldChange]:
    if before == after:
        return []
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [FieldChange(path=path, before=before, after=after)]
    return [
        change
        for key in dict.fromkeys([*before, *after])
        for change in changed_fields(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    ]


def name_some(names: Collection[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + more
