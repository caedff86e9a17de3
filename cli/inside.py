"""`tw exec`, `tw debug` and `tw cp`: the commands that work inside a task."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ..formats.inputs import read_input
from ..schemas.errors import BadInput, Conflict, Refusal, Unavailable
from . import output
from .common import JobName, Json, client, seconds
from .logs import Raw, Sink

if TYPE_CHECKING:
    from ..schemas.messages.relay import Stream

Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]
RunningTask = Annotated[int | None, typer.Option(min=0, help="Default: the first that runs.")]
Stdin = Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal. Implies --stdin.")]
KillAfter = Annotated[
    float | None, typer.Option(parser=seconds, metavar="DURATION", help="Kill it after this.")
]

# As for scp, a local path with a colon needs a slash before it.
_IN_TASK = re.compile(r"([^/:]+):(.*)", re.DOTALL)


def _first_task(job: str, *states: str) -> int | None:
    tasks = (task for state in states for task in client().tasks.list(job, state=state, limit=1))
    return next((task.index for task in tasks), None)


def _running_task(job: str, task: int | None) -> int:
    task = _first_task(job, "running") if task is None else task
    if task is None:
        raise Conflict(f"no task of job {job} is running")
    return task


class _Printer:
    """Prints a command's output as it comes, or at the end as JSON."""

    def __init__(self, task: int, raw: bool, as_json: bool) -> None:
        self._task, self._as_json = task, as_json
        self._sinks = {"stdout": Sink(sys.stdout, raw), "stderr": Sink(sys.stderr, raw)}
        self._kept = {name: bytearray() for name in self._sinks}

    def write(self, pieces: Iterable[tuple["Stream", bytes]]) -> None:
        for name, data in pieces:
            (self._kept[name].extend if self._as_json else self._sinks[name].write)(data)

    def exit(self, code: int) -> NoReturn:
        if self._as_json:
            texts = {name: data.decode(errors="replace") for name, data in self._kept.items()}
            output.print_json({"task": self._task, "exit_code": code, **texts})
        raise typer.Exit(code)


def execute(
    job: JobName,
    command: Command,
    task: RunningTask = None,
    stdin: Stdin = False,
    tty: Tty = False,
    timeout: KillAfter = None,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Run a command inside a task, and exit with its code. The command is logged as an event.

    Example: tw exec store --task 0 -t -- sh
    """
    from ..schemas.messages.streams import NoStream
    from ..schemas.views.output import MAX_STDIN_BYTES

    _check_output(tty, as_json)
    task = _running_task(job, task)
    printer, given = _Printer(task, raw or tty, as_json), b""
    if stdin or tty:
        try:
            _stream(printer, job, task, command, stdin=True, tty=tty, timeout=timeout, debug=False)
        except NoStream:
            # A short input can go with the request, as it did in release 0.1.0.
            if tty or len(given := read_input("-", MAX_STDIN_BYTES)) > MAX_STDIN_BYTES:
                raise
    for piece in client().tasks.run(job, task, command, stdin=given, timeout=timeout):
        printer.write([(piece.stream, piece.content)])
        if piece.error:
            raise Refusal(f"task {task}: {piece.error}")
        if piece.exit_code is not None:
            printer.exit(piece.exit_code)
    raise Unavailable("the reply ended before the command did")


def debug(
    job: JobName,
    command: Command,
    task: Annotated[int | None, typer.Option(min=0, help="Default: the first that fails.")] = None,
    stdin: Stdin = False,
    tty: Tty = False,
    timeout: KillAfter = None,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Run a command in a copy of a task that will not start, and then remove the copy.

    The copy has the task's image, environment, files and volumes. The task is not restarted while
    the copy is open. The command is logged as an event.

    Example: tw debug store --task 0 -t -- sh
    """
    _check_output(tty, as_json)
    task = _first_task(job, "restarting", "unhealthy", "running") if task is None else task
    if task is None:
        raise Conflict(f"no task of job {job} is on a host: `tw job status {job}` says why")
    printer = _Printer(task, raw or tty, as_json)
    _stream(printer, job, task, command, stdin=stdin or tty, tty=tty, timeout=timeout, debug=True)


def _check_output(tty: bool, as_json: bool) -> None:
    if tty and as_json:
        raise BadInput("--tty and --json cannot be used together")


def _stream(
    printer: _Printer,
    job: str,
    task: int,
    command: list[str],
    *,
    stdin: bool,
    tty: bool,
    timeout: float | None,
    debug: bool,
) -> NoReturn:
    from .terminal import exchange, raw_mode, this_terminal

    terminal = this_terminal() if tty else None
    with (
        client().tasks.open(
            job, task, command, terminal=terminal, timeout=timeout, debug=debug
        ) as stream,
        raw_mode(stream) if tty else contextlib.nullcontext(),
    ):
        printer.write(exchange(stream, stdin))
    assert stream.exit_code is not None
    printer.exit(stream.exit_code)


def copy(
    source: Annotated[str, typer.Argument(help="A local path, or JOB:PATH.")],
    destination: Annotated[str, typer.Argument(help="JOB:PATH, or a local path.")],
    task: RunningTask = None,
    as_json: Json = False,
) -> None:
    """Copy a file or a folder to or from a task. The copy is logged as an event.

    If the destination is a folder, the copy goes inside it. FOLDER/. copies only the contents.

    Example: tw cp store:/data/dump.rdb . --task 0
    """
    remote_source, remote_destination = map(_IN_TASK.fullmatch, (source, destination))
    remote = remote_source or remote_destination
    if not remote or (remote_source and remote_destination):
        raise BadInput(
            "write exactly one of the two paths as JOB:PATH, and a local path with a colon as ./A:B"
        )
    if not (source and destination):
        raise BadInput("the local path is empty")
    job, path = remote[1], remote[2] or "."
    if remote_source:
        task = _running_task(job, task)
        warnings = client().tasks.download(job, task, path, destination)
    else:
        if not os.path.exists(source):
            raise BadInput(f"{source}: no such file or folder")
        task = _running_task(job, task)
        warnings = client().tasks.upload(job, task, source, path)
    for warning in warnings:
        output.note(f"warning: {warning}")
    result = {"task": task, "source": source, "destination": destination, "warnings": warnings}
    output.report(as_json, result, f"Copied {source} to {destination} (task {task}).")
