"""Reads a Compose project into one tree: variables, `extends`, `include` and merged files."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from ...schemas.errors import BadInput
from ...schemas.mistakes import Location, suggest
from ..documents import MAX_FILE_BYTES
from ..encoding import check_size
from ..env_file import read_env_file
from ..inputs import input_name, read_input
from ..problems import Problems
from ..trees import Bare, Blank, Limits, Tagged, Tree, read_trees
from .interpolation import interpolate
from .merging import TAGS, in_long_form, merge, without_tags
from .nodes import Node, Notes, Origin

_LIMITS = Limits(values=200_000, characters=2 * MAX_FILE_BYTES)
# In the order in which Compose looks for them.
_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_MAX_CHAIN = 32


def load_project(
    paths: Sequence[str], env_files: Sequence[str], environment: Mapping[str, str], notes: Notes
) -> Node:
    """Later files are merged over earlier ones. A folder stands for its Compose files."""
    files = [file for path in paths for file in _files_of(Path(path))]
    loader = _Loader(notes)
    root = loader.project(files, files[0].parent, [*map(Path, env_files)], environment, ())
    for override in _overrides(files[0]):
        if override not in files:
            notes.at(
                str(override), 1, "is not read: name it after the first file, or pass the folder"
            )
    return without_tags(root).copy_at(())


def read_file(path: Path, named_by: Node | None = None) -> bytes:
    try:
        data = read_input(str(path), MAX_FILE_BYTES)
    except BadInput as error:
        if named_by is not None:
            named_by.fail(str(error))
        raise
    check_size(len(data), MAX_FILE_BYTES, str(path))
    return data


def read_variables(
    path: Path,
    found: dict[str, str],
    outer: Mapping[str, str],
    notes: Notes,
    *,
    raw: bool = False,
) -> None:
    """Adds an env file's entries to `found`. Its values may use `outer`, and earlier entries."""
    known = ChainMap(dict(outer), found)
    for entry in read_env_file(read_file(path), str(path), raw=raw):
        if entry.value is not None:
            at = Node(None, Origin(str(path), path.parent, known), entry.line, (entry.name,))
            found[entry.name] = _interpolated(entry.template, at, notes)
        elif entry.name in outer:
            found[entry.name] = outer[entry.name]


def _files_of(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    for name in _FILE_NAMES:
        if os.path.exists(path / name):
            return [path / name, *_overrides(path / name)[:1]]
    raise BadInput(f"{path}: the folder has none of {', '.join(_FILE_NAMES)}")


def _overrides(file: Path) -> list[Path]:
    names = [f"{file.stem}.override{suffix}" for suffix in (".yml", ".yaml")]
    found = [file.parent / name for name in names if os.path.exists(file.parent / name)]
    return found if file.name in _FILE_NAMES else []


def _interpolated(text: str, at: Node, notes: Notes) -> str:
    def on_unset(name: str) -> None:
        notes.add(at, f"the variable {name} is not set, so it is empty: set it, or put it in .env")

    try:
        return interpolate(text, at.origin.variables, on_unset)
    except ValueError as error:
        at.fail(str(error))


class _Loader:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._included: set[tuple[str, ...]] = set()

    def project(
        self,
        files: Sequence[Path],
        folder: Path,
        env_files: Sequence[Path],
        outer: Mapping[str, str],
        chain: tuple[str, ...],
    ) -> Node:
        own: dict[str, str] = {}
        for path in env_files or filter(os.path.isfile, [folder / ".env"]):
            read_variables(path, own, outer, self._notes)
        variables = {"PWD": os.path.abspath(folder)} | own | dict(outer)
        chain = (*chain, *map(os.path.realpath, files))
        root = Node({}, Origin(input_name(str(files[0])), folder, variables), 1)
        includes: list[Node] = []
        for file in files:
            for document in self._documents(file, folder, variables):
                self._extend_services(document)
                includes += document.entries().pop("include", document["include"]).items()
                root = merge(root, document)
        included = [self._include(entry, chain) for entry in includes]
        # Where two define the same thing, the file itself wins, and then the earlier include.
        merged = reduce(merge, [*reversed(included), root])
        return replace(root, value=merged.value)

    def _documents(
        self, file: Path, folder: Path, variables: Mapping[str, str], named_by: Node | None = None
    ) -> list[Node]:
        problems = Problems(input_name(str(file)))
        trees = read_trees(read_file(file, named_by), problems, _LIMITS, TAGS, mark_bare=True)
        problems.check()
        origin = Origin(problems.filename, folder, variables)
        name = next((t.value.get("name") for t in trees if isinstance(t.value, dict)), None)
        if not isinstance(name, str) or "$" in name:
            name = os.path.basename(os.path.abspath(folder)).lower()
        origin = replace(origin, variables={"COMPOSE_PROJECT_NAME": name, **variables})
        return [in_long_form(self._node(tree, origin, ())) for tree in trees]

    def _node(self, tree: Tree, origin: Origin, at: Location) -> Node:
        value, node = tree.value, Node(None, origin, tree.line, at)
        if isinstance(value, Tagged):
            return replace(self._node(Tree(value.value, tree.line), origin, at), tag=value.tag)
        if isinstance(value, dict):
            node.value = {key: self._node(tree.child(key), origin, (*at, key)) for key in value}
        elif isinstance(value, list):
            node.value = [self._node(t, origin, (*at, i)) for i, t in enumerate(tree.items())]
        elif isinstance(value, Bare) and value in ("True", "TRUE", "False", "FALSE"):
            node.value = value.lower()
        elif not isinstance(value, Blank):
            node.bare = isinstance(value, Bare)
            # An extension only holds anchors, whose values are replaced where they are used.
            is_extension = len(at) > 0 and str(at[0]).startswith("x-")
            node.value = str(value) if is_extension else _interpolated(value, node, self._notes)
        return node

    def _include(self, entry: Node, chain: tuple[str, ...]) -> Node:
        is_short = isinstance(entry.value, str)
        paths = _one_or_more(entry if is_short else entry["path"])
        if not paths:
            entry.fail("needs a path")
        files = [each.path() for each in paths]
        for named_by, file in zip(paths, files, strict=True):
            if not os.path.isfile(file):
                named_by.fail(f"there is no file {file}: only local files can be included")
            if os.path.realpath(file) in chain or len(chain) > _MAX_CHAIN:
                named_by.fail(f"{file} includes itself")
        # Two files may both include a third.
        if (key := tuple(map(os.path.realpath, files))) in self._included:
            return replace(entry, value=None)
        self._included.add(key)
        folder, env_files = files[0].parent, []
        if not is_short:
            folder = entry["project_directory"].path() if entry["project_directory"] else folder
            env_files = [each.path() for each in _one_or_more(entry["env_file"])]
            for unknown in entry.unread():
                self._notes.drop(unknown, "it is not a key of include")
        included = self.project(files, folder, env_files, entry.origin.variables, chain)
        return without_tags(included)

    def _extend_services(self, document: Node) -> None:
        services = document["services"].entries()
        services.update({name: self._extended(name, services, ()) for name in services})

    def _extended(
        self, name: str, services: dict[str, Node], chain: tuple[tuple[str, str], ...]
    ) -> Node:
        service = services[name]
        if not (extends := service["extends"]):
            return service
        link = (os.path.realpath(service.origin.filename), name)
        if link in chain or len(chain) > _MAX_CHAIN:
            extends.fail(f"is a cycle: the service {name} extends itself")
        is_short = isinstance(extends.value, str)
        base = extends.text() if is_short else extends["service"].text()
        if not is_short and extends["file"]:
            file = extends["file"].path()
            documents = self._documents(
                file, file.parent, service.origin.variables, extends["file"]
            )
            services = {k: v for each in documents for k, v in each["services"].entries().items()}
        if base not in services:
            extends.fail(f"there is no service {base}: {suggest(base, services)}")
        own = {key: each for key, each in service.entries().items() if key != "extends"}
        inherited = without_tags(self._extended(base, services, (*chain, link)))
        return merge(inherited, replace(service, value=own), keep_line=False)


def _one_or_more(node: Node) -> list[Node]:
    return [node] if isinstance(node.value, str) else node.items()
