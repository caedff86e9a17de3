"""Reads the files and folders that `validate`, `plan` and `apply` are given, and warns."""

from collections.abc import Iterable, Iterator, Sequence
from os.path import realpath
from pathlib import Path

from ..formats.documents import MAX_FILE_BYTES, Document, Reader, Written, read_variables
from ..formats.inputs import input_name, read_input
from ..schemas.errors import BadInput
from ..schemas.job import JobSpec
from ..schemas.job_order import find_cycle
from ..schemas.job_warnings import job_warnings
from ..schemas.mistakes import describe, suggest
from ..schemas.plan import DocumentWarning
from .common import assignments
from .output import note, plural

_SUFFIXES = (".yaml", ".yml", ".json")


class Documents:
    """Every warning goes through `warn`, whether this process or the server has found it."""

    def __init__(
        self, paths: Sequence[str], variables: Sequence[str], files: Sequence[str], strict: bool
    ) -> None:
        self._strict = strict
        self._warned: set[str] = set()
        self.warnings: list[DocumentWarning] = []
        if [*dict.fromkeys(paths), *files].count("-") > 1:
            raise BadInput("standard input can be read only once")
        from_files: dict[str, tuple[str, str]] = {}
        for path in files:
            if not (values := read_variables(_content(path), input_name(path))):
                self._say(f"{input_name(path)}: the file sets no variable, so defaults are used")
            for name, (value, line) in values.items():
                from_files[name] = (value, f"{input_name(path)}:{line}")
        from_options = assignments("--var", variables)
        reader = Reader({name: value for name, (value, _) in from_files.items()} | from_options)
        self._written = _read(paths, reader, not_documents=files)
        self.all: list[Document] = [each.document for each in self._written.values()]

        # A misspelt --var would deploy the default. A variables file may be shared, so it warns.
        for name in sorted(from_options.keys() - reader.variables):
            if reader.variables:
                raise BadInput(f"--var {name}: {_unused(name, reader)}")
            self._say(f"--var {name}: {_unused(name, reader)}")
        for name, (_, where) in from_files.items():
            if name not in reader.variables:
                self._say(f"{where}: {name}: {_unused(name, reader)}")
        self.warn(w for each in self.all if isinstance(each, JobSpec) for w in job_warnings(each))

    def warn(self, warnings: Iterable[DocumentWarning]) -> None:
        for each in warnings:
            where = self._written[each.kind, each.name].where(tuple(each.field))
            if each not in self.warnings:
                self.warnings.append(each)
                self._say(f"{where}: {describe((tuple(each.field), each.message))}")

    def refuse_warnings(self) -> None:
        """With --strict, raises BadInput if there has been a warning."""
        if self._strict and self._warned:
            count = plural(len(self._warned), "warning")
            raise BadInput(f"{count}, which --strict makes an error; nothing was changed")

    def _say(self, text: str) -> None:
        self._warned.add(text)
        note(f"warning: {text}")


def _content(path: str) -> bytes:
    return read_input(path, MAX_FILE_BYTES)


def _unused(name: str, reader: Reader) -> str:
    if not reader.variables:
        return "is not used, because no file declares variables with kind: variables"
    return f"no file has this variable: {suggest(name, sorted(reader.variables))}"


def _files_of(path: str) -> Iterator[str]:
    """A folder's own YAML and JSON files. Its subfolders are for sources and variables."""
    if path == "-" or not Path(path).is_dir():
        yield path
        return
    try:
        listed = sorted(Path(path).iterdir())
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    for file in listed:
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and not file.is_dir():
            yield str(file)


def _read(
    paths: Sequence[str], reader: Reader, not_documents: Sequence[str]
) -> dict[tuple[str, str], Written]:
    files = {realpath(file): file for path in paths for file in _files_of(path)}
    outcomes: dict[str, list[Written] | BadInput] = {}
    for file in files.values():
        try:
            outcomes[file] = reader.read(_content(file), input_name(file), Path(file).parent)
        except BadInput as error:
            outcomes[file] = error
    # A folder may also hold the variables file, and the files that its jobs take as a `source`.
    others = {*map(realpath, not_documents), *map(realpath, reader.sources)}
    for other in others - {*map(realpath, paths)}:
        outcomes.pop(files.get(other, ""), None)

    written: dict[tuple[str, str], Written] = {}
    problems = [str(each) for each in outcomes.values() if isinstance(each, BadInput)]
    for each in (each for found in outcomes.values() if isinstance(found, list) for each in found):
        kind, name = each.document.kind, each.document.name
        if (first := written.setdefault((kind, name), each)) is not each:
            problems.append(f"{each.filename}: the {kind} {name} is also in {first.filename}")
    if problems:
        raise BadInput("\n".join(problems))
    if not written:
        raise BadInput(f"{', '.join(paths)}: there is no .yaml, .yml or .json file with documents")
    jobs = [each.document for each in written.values() if isinstance(each.document, JobSpec)]
    if cycle := find_cycle({job.name: job.after for job in jobs}):
        where = written["job", cycle[0]].where(("after",))
        raise BadInput(f"{where}: after: is a cycle: {' waits for '.join(cycle)}")
    return written
