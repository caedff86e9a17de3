"""`files.PATH.source`: takes a file's text from a file or a folder beside the job file."""

from pathlib import Path
from typing import Any

from ...schemas.mistakes import Location, describe, quoted
from ..local_files import LocalFile, Unreadable, read_local
from ..problems import Problems
from ..trees import Blank, Tree


def inline_sources(
    job: Tree, folder: Path, problems: Problems, limit: int, read: set[Path]
) -> None:
    """Replaces each `source` by `text`, in place. Adds the paths of the sources to `read`."""
    if not isinstance(job.value, dict) or not isinstance(job.value.get("files"), dict):
        return
    files = job.child("files")
    for path, fields in list(files.value.items()):
        if not isinstance(fields, dict) or "source" not in fields:
            continue
        at: Location = ("files", path, "source")
        line = job.line_of(at)
        del files.value[path]
        try:
            found = _read(fields, folder, limit, read)
        except Unreadable as error:
            problems.add(line, describe((at, str(error))))
            continue
        for file in found:
            target = file.under(path)
            if target in files.value:
                problems.add(line, describe((at, f"{quoted(target)} is also listed by itself")))
            limit -= len(file.text)
            files.value[target] = entry = type(fields)(fields)
            del entry["source"]
            entry["text"] = file.text
            if file.executable:
                entry.setdefault("mode", "0755")
            entry.lines = fields.lines | {"text": line}  # type: ignore[attr-defined]
            files.value.lines[target] = files.line_of((path,)) if target == path else line


def _read(fields: dict[str, Any], folder: Path, limit: int, read: set[Path]) -> list[LocalFile]:
    source = fields["source"]
    if not isinstance(source, str) or isinstance(source, Blank) or not source.isprintable():
        raise Unreadable("must be the path of a file or a folder")
    if "text" in fields:
        raise Unreadable("cannot go with text: keep one")
    if not source:
        raise Unreadable("must not be empty")
    read.add((folder / source).absolute())
    if not (found := read_local(folder / source, limit)):
        raise Unreadable(f"the folder {folder / source} has no files")
    return found
