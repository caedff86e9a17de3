"""Two revisions of a job, line by line."""

from difflib import SequenceMatcher
from typing import Any, NamedTuple

import yaml

from ...schemas.job import JobSpec
from ...schemas.views.jobs import RevisionView

_CONTEXT = 3
# Matching takes quadratic time at worst. Longer specs are shown as one removal and one addition.
_MOST_MATCHED = 5000


class Line(NamedTuple):
    # same, added, removed, or gap (lines that are left out).
    change: str
    text: str


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def as_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def _lines(revision: RevisionView) -> list[str]:
    spec = JobSpec.model_validate(revision.spec).model_dump(mode="json", exclude_defaults=True)
    lines = as_yaml({"kind": "job", "name": revision.job} | spec).splitlines()
    # Two revisions may differ only in the image digest or the secret versions.
    if revision.image_digest:
        lines.append(f"# image {revision.image_digest}")
    secrets = sorted(revision.secret_versions.items())
    return lines + [f"# secret {name}, version {version}" for name, version in secrets]


def spec_diff(base: RevisionView, shown: RevisionView) -> list[Line]:
    """Returns the differences, or all of `shown` if the two are the same."""
    old, new = _lines(base), _lines(shown)
    if old == new:
        return [Line("same", text) for text in new]
    if max(len(old), len(new)) > _MOST_MATCHED:
        return [Line("removed", text) for text in old] + [Line("added", text) for text in new]
    lines: list[Line] = []
    for hunk in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        if hunk[0][1] > 0:
            lines.append(Line("gap", "…"))
        for verb, old_from, old_to, new_from, new_to in hunk:
            if verb != "equal":
                lines += [Line("removed", text) for text in old[old_from:old_to]]
            change = "same" if verb == "equal" else "added"
            lines += [Line(change, text) for text in new[new_from:new_to]]
    return lines
