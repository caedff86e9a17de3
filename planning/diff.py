"""The fields in which two documents differ."""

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
