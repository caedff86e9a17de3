"""Turns files, and JSON that arrives by the API, into validated specs.

Invalid input raises `BadInput`, with one line for each problem: `file:line: field: cause`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ...schemas.base import Spec
from ...schemas.errors import BadInput
from ...schemas.job import JobSpec
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.mistakes import MAX_MISTAKES, Location, Mistakes, closest, describe, quoted, suggest
from ...schemas.notification import NotificationSpec
from ...schemas.pool import EntitlementSpec, ProfileSpec
from ...schemas.units import KIB, MIB
from ..encoding import check_size
from ..problems import Problems
from ..syntax import MAX_DEPTH, TOO_DEEP
from ..trees import Limits, Tree, read_trees
from .sources import inline_sources
from .validation import validate
from .variables import Given, Substitution, is_declaration, read_variables_file

__all__ = [
    "MAX_DOCUMENTS",
    "MAX_DOCUMENT_BYTES",
    "MAX_FILE_BYTES",
    "Document",
    "Reader",
    "Written",
    "in_apply_order",
    "parse_document",
    "parse_job",
    "read_documents",
    "read_variables",
]

Document = JobSpec | EntitlementSpec | ProfileSpec | MaintenanceSpec | NotificationSpec

MAX_FILE_BYTES = 4 * MIB
MAX_DOCUMENTS = 1000
# A job is sent through Temporal, which limits a payload to 2 MiB.
MAX_DOCUMENT_BYTES = 512 * KIB

_LIMITS = Limits(values=200_000, characters=2 * MAX_FILE_BYTES)
_KINDS: dict[str, type[Document]] = {
    "job": JobSpec,
    "entitlement": EntitlementSpec,
    "profile": ProfileSpec,
    "maintenance": MaintenanceSpec,
    "notification": NotificationSpec,
}
_TOO_LARGE = (
    f"the document is larger than the limit of {MAX_DOCUMENT_BYTES // KIB} KiB as JSON: "
    "move large files into an image"
)

_Model = TypeVar("_Model", bound=Spec)


@dataclass(frozen=True)
class Written:
    """A document, and where it was written."""

    document: Document
    filename: str
    tree: Tree

    def where(self, location: Location) -> str:
        return f"{self.filename}:{self.tree.line_of(location)}"


class Reader:
    """Reads files with the same given variables, and remembers what they refer to."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        # The variables that any file declares or uses.
        self.variables: set[str] = set()
        # The files and folders that any job takes as a `source`.
        self.sources: set[Path] = set()

    def read(self, data: bytes, filename: str, folder: Path) -> list[Written]:
        """Returns a file's documents in order. Raises BadInput if any is invalid."""
        check_size(len(data), MAX_FILE_BYTES, filename)
        problems = Problems(filename)
        trees = list(_flatten_lists(read_trees(data, problems, _LIMITS)))
        if not trees:
            problems.stop(1, "there is no document in the file: start with kind: job")
        if len(trees) > MAX_DOCUMENTS:
            problems.stop(
                trees[MAX_DOCUMENTS].line, f"more than the limit of {MAX_DOCUMENTS:,} documents"
            )
        written: dict[tuple[str, str], Written] = {}
        for tree in self._with_variables(trees, problems):
            inline_sources(tree, folder, problems, MAX_DOCUMENT_BYTES, self.sources)
            try:
                document = _validated(tree.value, _model_of(tree.value))
            except Mistakes as mistakes:
                for mistake in mistakes.found:
                    problems.add(tree.line_of(mistake[0]), describe(mistake))
                continue
            key = (document.kind, document.name)
            first = written.setdefault(key, Written(document, filename, tree)).tree
            if first is not tree:
                cause = f"the {' '.join(key)} is already defined on line {first.line_of(('name',))}"
                problems.add(tree.line_of(("name",)), f"name: {cause}")
        problems.check()
        return list(written.values())

    def _with_variables(self, trees: list[Tree], problems: Problems) -> list[Tree]:
        documents = [tree for tree in trees if not is_declaration(tree)]
        if len(documents) == len(trees):
            return trees
        if not documents:
            cause = "variables apply only to their own file: add its jobs, or use --var-file"
            problems.stop(trees[0].line, cause)
        substitution = Substitution(self._given, problems, _LIMITS)
        for tree in filter(is_declaration, trees):
            substitution.declare(tree)
        for tree in documents:
            substitution.apply(tree)
        self.variables |= substitution.names
        # A missing value would also be reported as an invalid field.
        problems.check()
        return documents


def read_documents(data: bytes, filename: str) -> list[Document]:
    """Reads one YAML or JSON file, with its variables at their defaults."""
    return [each.document for each in Reader({}).read(data, filename, Path(filename).parent)]


def read_variables(data: bytes, filename: str) -> dict[str, Given]:
    check_size(len(data), MAX_FILE_BYTES, filename)
    return read_variables_file(data, filename, _LIMITS)


def parse_document(value: object) -> Document:
    """A document of any kind, from decoded JSON."""
    try:
        return _validated(value, _model_of(value))
    except Mistakes as mistakes:
        raise _bad_input(mistakes) from None


def parse_job(value: object) -> JobSpec:
    """A job, from decoded JSON. Its `kind` may be left out."""
    try:
        if isinstance(value, dict) and value.get("kind", "job") != "job":
            raise Mistakes([(("kind",), "only a job is accepted here: write kind: job")])
        return _validated(value, JobSpec)
    except Mistakes as mistakes:
        raise _bad_input(mistakes) from None


def _bad_input(mistakes: Mistakes) -> BadInput:
    return BadInput("\n".join(map(describe, mistakes.found[:MAX_MISTAKES])))


def _flatten_lists(trees: list[Tree]) -> Iterator[Tree]:
    for tree in trees:
        yield from tree.items() if isinstance(tree.value, list) else [tree]


def _model_of(value: object) -> type[Document]:
    if not isinstance(value, dict):
        raise Mistakes([((), "a document is a mapping of fields, such as kind: job and name: web")])
    kind = value.get("kind")
    if not isinstance(kind, str):
        raise Mistakes([(("kind",), f"is required: use one of {', '.join(_KINDS)}")])
    if kind == "variables" or closest(kind, ["variables"]):
        cause = "only `tw` replaces variables" if kind == "variables" else "did you mean variables?"
        raise Mistakes([(("kind",), f"{quoted(kind)} is not a kind here: {cause}")])
    if kind not in _KINDS:
        raise Mistakes([(("kind",), f"{quoted(kind)} is not a kind: {suggest(kind, _KINDS)}")])
    return _KINDS[kind]


def _validated(value: object, model: type[_Model]) -> _Model:
    _check_shape(value)
    spec = validate(value, model)
    if len(json.dumps(spec.document(), separators=(",", ":"))) > MAX_DOCUMENT_BYTES:
        raise Mistakes([((), _TOO_LARGE)])
    return spec


def _check_shape(document: object) -> None:
    """Refuses what is too large, too deep or not JSON, before anything else looks at it."""
    size = 0
    pending: list[tuple[Any, int]] = [(document, 1)]
    while pending:
        value, depth = pending.pop()
        if not isinstance(value, str | int | float | dict | list | None):
            raise Mistakes([((), f"a value of type {type(value).__name__} is not JSON")])
        size += 2 + (len(value) if isinstance(value, str) else 0)
        if size > MAX_DOCUMENT_BYTES:
            raise Mistakes([((), _TOO_LARGE)])
        if isinstance(value, dict | list):
            if depth > MAX_DEPTH:
                raise Mistakes([((), TOO_DEEP)])
            pending += ((item, depth + 1) for item in value)
        if isinstance(value, dict):
            pending += ((item, depth + 1) for item in value.values())


def in_apply_order(documents: Iterable[Document], kinds: Iterable[str]) -> list[Document]:
    """Sorts by kind. An entitlement with `share` comes after the one whose hosts it uses."""
    ranks = {kind: rank for rank, kind in enumerate(kinds)}
    listed = list(documents)
    for each in listed:
        if each.kind not in ranks:
            raise BadInput(f"{each.kind} {each.name}: this release cannot apply a {each.kind}")
    return sorted(listed, key=lambda each: (ranks[each.kind], bool(getattr(each, "share", None))))
