"""What is valid in a job, but probably not what its author meant. No server is needed for these."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from .job import JobSpec
from .messages.agent_api import ReferencedJob
from .mistakes import MAX_MISTAKES, Location, Mistake, closest, quoted, suggest
from .plan import DocumentWarning
from .references import (
    PLACEHOLDER,
    Path,
    placeholder_paths,
    references,
    template_names,
    template_paths,
)

# The keys that may follow each key. `*` stands for any name.
_Keys = Mapping[str, Any]
_PLACEHOLDERS: _Keys = {
    "task": {"index": {}},
    "host": {"name": {}, "address": {}},
    "ports": {"*": {}},
    "volumes": {"*": {}},
    "scratch": {"*": {}},
    "jobs": {"*": {"address": {}, "ports": {"*": {}}}},
}
_TEMPLATE_VARIABLES: _Keys = {
    **_PLACEHOLDERS,
    "task": {"index": {}, "replacement": {}, "joining": {}},
    "tasks": {},
    "jobs": {"*": {name: {} for name in (*ReferencedJob.model_fields, "healthy")}},
}
# A shell's `${NAME}` has no dot, so it never matches.
_DOTTED = re.compile(r"\$\{\s*(\w+(?:\.[\w-]+)+)\s*\}")
_TEMPLATE_USE = re.compile(
    r"\{\{-?\s*((?:host|task|ports|volumes|scratch|jobs)(?:\.[\w-]+)+)\s*-?\}\}"
)


def job_warnings(job: JobSpec) -> list[DocumentWarning]:
    found = islice(dict.fromkeys(_doubts(job)), MAX_MISTAKES)
    return [DocumentWarning.about(job, location, message) for location, message in found]


def _doubts(job: JobSpec) -> Iterator[Mistake]:
    for location, text in _texts(job.model_dump(mode="json", exclude_defaults=True), ()):
        file = job.files[str(location[1])] if location[0] == "files" else None
        is_file_text = file is not None and location[2:] == ("text",)
        is_template = file is not None and is_file_text and file.template
        for cause in islice(_placeholder_doubts(text, is_file_text), MAX_MISTAKES):
            yield location, cause
        doubts = _template_doubts(text) if is_template else _not_a_template(text, is_file_text)
        for cause in islice(doubts, MAX_MISTAKES):
            yield location, cause
    for path, file in job.files.items():
        if file.template and file.on_change == "restart":
            for name in (
                p[1] for p in template_paths(file.text) if p[::2][:2] == ("jobs", "healthy")
            ):
                cause = f"every task restarts whenever a task of job {name} starts or stops"
                yield ("files", path, "text"), f"{cause}: set on_change, such as {{signal: HUP}}"


def _texts(value: Any, at: Location) -> Iterator[tuple[Location, str]]:
    if isinstance(value, str):
        yield at, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, (*at, key))


def _placeholder_doubts(text: str, in_file: bool) -> Iterator[str]:
    for use in _DOTTED.finditer(text):
        path = tuple(use[1].split("."))
        stays = f"{quoted(use[0])} stays as typed"
        if in_file:
            # Other programs have placeholders of their own, so only an exact match is reported.
            if PLACEHOLDER.fullmatch(use[0]):
                yield f"{stays} in a file: set template: true, and write {{{{ {use[1]} }}}}"
        elif path[0] == "var":
            yield f"{stays}: it is replaced only in a file that has a kind: variables document"
        elif not PLACEHOLDER.fullmatch(use[0]):
            guess = "${" + ".".join(_corrected(path, _PLACEHOLDERS)) + "}"
            if PLACEHOLDER.fullmatch(guess):
                yield f"{stays}: did you mean {guess}?"
            elif path[0] in _PLACEHOLDERS:
                forms = ", ".join(f"${{{form}}}" for form in _forms(path[0], _PLACEHOLDERS))
                yield f"{stays}: use one of {forms}"


def _not_a_template(text: str, in_file: bool) -> Iterator[str]:
    for use in _TEMPLATE_USE.finditer(text):
        if PLACEHOLDER.fullmatch(placeholder := f"${{{use[1]}}}"):
            advice = "set template: true" if in_file else f"did you mean {placeholder}?"
            yield f"{quoted(use[0])} stays as typed: {advice}"


def _template_doubts(text: str) -> Iterator[str]:
    own = template_names(text)
    for path in dict.fromkeys(template_paths(text)):
        if path[0] not in own and (choices := _choices_at_unknown_key(path, _TEMPLATE_VARIABLES)):
            guess = _corrected(path, _TEMPLATE_VARIABLES)
            advice = f"did you mean {'.'.join(guess)}?"
            if _choices_at_unknown_key(guess, _TEMPLATE_VARIABLES):
                advice = suggest("", choices)
            yield f"the template uses {quoted('.'.join(path))}, which has no value: {advice}"


def _choices_at_unknown_key(path: Path, keys: _Keys) -> Collection[str]:
    """Empty if every key is known, as far as they can be checked."""
    if not path or not keys:
        return ()
    inner = keys.get("*", keys.get(path[0]))
    return keys if inner is None else _choices_at_unknown_key(path[1:], inner)


def _corrected(path: Path, keys: _Keys) -> Path:
    if not path or not keys:
        return path
    if "*" in keys:
        return (path[0], *_corrected(path[1:], keys["*"]))
    key = closest(path[0], keys) or path[0]
    return (key, *_corrected(path[1:], keys.get(key, {})))


def _forms(key: str, keys: _Keys) -> list[str]:
    shown = "NAME" if key == "*" else key
    inner = [form for each in keys[key] for form in _forms(each, keys[key])]
    return [f"{shown}.{form}" for form in inner] or [shown]


def used_jobs(job: JobSpec) -> dict[str, Location]:
    """The other jobs that it refers to or discovers, each with the first field that does so."""
    found: dict[str, Location] = {}
    for location, text in _texts(job.document(), ()):
        is_file_text = location[0] == "files" and location[2:] == ("text",)
        if is_file_text and job.files[str(location[1])].template:
            paths = list(template_paths(text))
        else:
            paths = [] if is_file_text else placeholder_paths(text)
        for name in (path[1] for path in paths if path[0] == "jobs"):
            found.setdefault(name, location)
    used = {name: found.get(name, ()) for name in sorted(references(job).jobs)}
    for position, name in enumerate(job.discover):
        used.setdefault(name, ("discover", position))
    used.pop(job.name, None)
    return used
