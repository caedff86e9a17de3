"""Validation rules that involve several fields of a task."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from .mistakes import Location, Mistake, quoted, repeats, suggest
from .parts import Part
from .references import PLACEHOLDER, Path, placeholder_paths, template_paths
from .reloading import reload_commands
from .text_fields import HOST_NAME, path_parts

if TYPE_CHECKING:
    from .task import TaskSpec


def task_mistakes(spec: "TaskSpec") -> Iterator[Mistake]:
    yield from _program(spec)
    yield from _parts(spec)
    yield from _hostname(spec)
    yield from _ports(spec)
    yield from _references(spec)
    yield from _variables(spec)
    yield from _paths(spec)


def port_name(spec: "TaskSpec", given: str | None) -> str:
    """Returns the name of the port given by name or number. None selects the job's only port."""
    ports = spec.ports
    if given is None:
        if len(ports) == 1:
            return next(iter(ports))
        if not ports:
            raise ValueError("the job has no port to check: add ports: {http: auto}")
        raise ValueError(f"say which port to check: {', '.join(ports)}")
    if given in ports:
        return given
    for name, number in (*_fixed_inner_ports(spec), *spec.host_ports.items()):
        if number != "auto" and str(number) == given:
            return name
    raise ValueError(_undeclared("ports", given, ports))


def _fixed_inner_ports(spec: "TaskSpec") -> list[tuple[str, int]]:
    fixed = ((name, port) for name, port in spec.ports.items() if port != "auto")
    return [(name, port if isinstance(port, int) else port.to) for name, port in fixed]


def undeclared_in(spec: "TaskSpec", location: Location, paths: Iterable[Path]) -> Iterator[Mistake]:
    """The ports, volumes and scratch folders that are referred to but not declared."""
    # In a job with no scratch folders, ${scratch.NAME} is plain text, as it was in release 0.1.0.
    fields = ("ports", "volumes", "scratch") if spec.scratch else ("ports", "volumes")
    for path in dict.fromkeys(path[:2] for path in paths):
        if len(path) == 2 and path[0] in fields:
            field, name = path
            if name not in getattr(spec, field):
                yield location, _undeclared(field, name, getattr(spec, field))


def _undeclared(field: str, name: str, declared: Collection[str]) -> str:
    advice = suggest(name, declared) if declared else "declare it there"
    return f"{quoted(name)} is not among the job's {field}: {advice}"


def _program(spec: "TaskSpec") -> Iterator[Mistake]:
    if spec.command and not spec.command[0].strip():
        yield ("command", 0), "the program's name is empty"
    if spec.host_mounts and spec.type != "system":
        yield ("host_mounts",), "is only for jobs with type: system; use a volume"
    if spec.image is not None:
        return
    if not spec.command:
        yield (), "a job needs a command or an image"
    if spec.user is not None:
        yield ("user",), "needs an image: a plain process runs as the user that its agent chooses"
    if spec.host_mounts:
        yield ("host_mounts",), "needs an image: a plain process sees the host's files already"
    if spec.network == "private":
        yield ("network",), "private needs an image: a plain process uses the host's network"
    for field in ("workdir", "hostname", "read_only", "capabilities"):
        if getattr(spec, field):
            yield (field,), "needs an image"
    for name in spec.files:
        if name.startswith("/"):
            yield ("files", name), "an absolute path needs an image: leave out the first /"


def _located_parts(spec: "TaskSpec") -> Iterator[tuple[Location, Part]]:
    yield from ((("init", position), step) for position, step in enumerate(spec.init))
    yield from ((("sidecars", position), each) for position, each in enumerate(spec.sidecars))


def _parts(spec: "TaskSpec") -> Iterator[Mistake]:
    for at, first in repeats((at, part.name) for at, part in _located_parts(spec)):
        yield (*at, "name"), f"is already a name under {first[0]}"
    for at, part in _located_parts(spec):
        if part.command and not part.command[0].strip():
            yield (*at, "command", 0), "the program's name is empty"
        if not (part.command or part.image or (part.args and spec.image)):
            yield at, "needs a command or an image"
        for field in ("user", "workdir", "read_only"):
            if getattr(part, field) and not (part.image or spec.image):
                yield (*at, field), "needs an image"


def _hostname(spec: "TaskSpec") -> Iterator[Mistake]:
    if spec.hostname is not None:
        sample = PLACEHOLDER.sub("0", spec.hostname)
        if len(sample) > 63 or not re.fullmatch(HOST_NAME, sample.lower()):
            advice = "use up to 63 letters, digits, _ . and -"
            yield ("hostname",), f"{quoted(spec.hostname)} is not a host name: {advice}"


def _ports(spec: "TaskSpec") -> Iterator[Mistake]:
    for name, port in spec.ports.items():
        if spec.network != "private" and not isinstance(port, int | str):
            yield ("ports", name), "`to` needs network: private; otherwise use auto or a number"
    on_host = [(name, port) for name, port in spec.host_ports.items() if port != "auto"]
    repeated = {
        name: f"{dict(numbers)[name]} is already the port {first}"
        for numbers in (on_host, _fixed_inner_ports(spec))
        for name, first in repeats(numbers)
    }
    yield from ((("ports", name), cause) for name, cause in repeated.items())
    for field, check in spec.checks.items():
        if check.command is None:
            try:
                port_name(spec, getattr(check, check.port_field))
            except ValueError as error:
                yield (field, check.port_field), str(error)


def _references(spec: "TaskSpec") -> Iterator[Mistake]:
    commands: dict[Location, list[str]] = {("command",): spec.command, ("args",): spec.args}
    commands |= {(field, "command"): check.command or [] for field, check in spec.checks.items()}
    env: dict[Location, str] = {("env", name): value for name, value in spec.env.items()}
    for at, part in _located_parts(spec):
        commands |= {(*at, "command"): part.command, (*at, "args"): part.args}
        env |= {(*at, "env", name): value for name, value in part.env.items()}
    commands |= reload_commands(spec)
    yield from undeclared_in(spec, ("hostname",), placeholder_paths(spec.hostname or ""))
    for location, words in commands.items():
        for position, word in enumerate(words):
            yield from undeclared_in(spec, (*location, position), placeholder_paths(word))
    for location, value in env.items():
        yield from undeclared_in(spec, location, placeholder_paths(value))
    for name, file in spec.files.items():
        if file.template:
            yield from undeclared_in(spec, ("files", name, "text"), template_paths(file.text))


def _variables(spec: "TaskSpec") -> Iterator[Mistake]:
    taken = set(spec.env)
    for name, use in spec.secrets.items():
        if use.env in taken:
            yield ("secrets", name, "env"), f"{use.env} is already set by env or another secret"
        elif use.env:
            taken.add(use.env)


def _paths(spec: "TaskSpec") -> Iterator[Mistake]:
    """Reports two things at one path, and anything whose parent folder is a file."""
    files: dict[Location, str] = {("files", name): name for name in spec.files}
    files |= {("secrets", name, "file"): u.file for name, u in spec.secrets.items() if u.file}
    paths = files | {("volumes", name, "path"): v.path for name, v in spec.volumes.items()}
    paths |= {("scratch", name): path for name, path in spec.scratch.items()}
    paths |= {("host_mounts", path): path for path in spec.host_mounts}
    keys = {at: (path.startswith("/"), *path_parts(path)) for at, path in paths.items()}
    for location, first in repeats(keys.items()):
        yield location, f"{quoted(paths[location])} is already used under {first[0]}"
    file_at = {keys[location]: path for location, path in files.items()}
    for location, key in keys.items():
        for length in range(2, len(key)):
            if file := file_at.get(key[:length]):
                yield location, f"lies inside {quoted(file)}, which is a file"
