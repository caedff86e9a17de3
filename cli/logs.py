"""`tw logs`."""

import codecs
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from ..schemas.errors import BadInput, Conflict
from . import output
from .common import JobName, client
from .progress import exit_unless

if TYPE_CHECKING:
    from ..schemas.views.output import Output

Raw = Annotated[bool, typer.Option("--raw", help="Do not escape control characters.")]
# A longer line is split, so that output without line breaks cannot use up the memory.
_MAX_LINE_BYTES = 1024**2
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Sink:
    """Passes a task's bytes on unchanged, but shows control characters on a terminal as text."""

    def __init__(self, stream: TextIO, raw: bool) -> None:
        self._stream = stream
        guarded = stream.isatty() and not raw
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if guarded else None

    def write(self, data: bytes) -> None:
        if self._decoder:
            text = self._decoder.decode(data).replace("\r\n", "\n")
            data = output.printable(text, lines=True).encode()
        self._stream.buffer.write(data)
        self._stream.buffer.flush()


class _Lines:
    """Joins pieces of output into whole lines, separately for each attempt and stream."""

    def __init__(self) -> None:
        self._begun: dict[tuple[int, int, str], bytes] = {}

    def of(self, piece: "Output") -> Iterable[tuple[str, bytes, bool]]:
        """Yields each line with its stream, and whether the line continues in the next."""
        key = (piece.task, piece.attempt, piece.stream)
        *lines, rest = (self._begun.pop(key, b"") + piece.content).split(b"\n")
        yield from ((piece.stream, line, False) for line in lines)
        if len(rest) > _MAX_LINE_BYTES:
            # Split before the last character, which may be unfinished.
            end = len(rest[:-4] + rest[-4:].rstrip(_CONTINUATION_BYTES)) - 1
            yield piece.stream, rest[:end], True
            rest = rest[end:]
        self._begun[key] = rest
        for stream in ("stdout", "stderr") if piece.done else ():
            if last := self._begun.pop((piece.task, piece.attempt, stream), b""):
                yield stream, last, False


def logs(
    job: JobName,
    task: Annotated[int | None, typer.Option(min=0, help="Default: all, with prefixes.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing, also across restarts.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, help="Only each task's last lines.")
    ] = None,
    attempt: Annotated[
        int | None, typer.Option(min=0, help="An earlier run, from `tw job attempts`.")
    ] = None,
    previous: Annotated[
        bool,
        typer.Option(
            "--previous", "-p", help="The run that crashed last, else the attempt before."
        ),
    ] = False,
    part: Annotated[
        str | None, typer.Option(metavar="NAME", help="An init step or a sidecar.")
    ] = None,
    stream: Annotated[str | None, typer.Option(help="Only stdout or stderr.")] = None,
    raw: Raw = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object for each line.")] = False,
) -> None:
    """Print what a job's tasks wrote.

    Example: tw logs web --task 0 --follow
    """
    if previous and attempt is None:
        attempt, previous = _previous_run(job, task, part)
    prefixed = task is None and attempt is None and _has_several_tasks(job)
    pieces = client().tasks.logs(
        job,
        task,
        attempt=attempt,
        tail=tail,
        stream=stream,
        follow=follow,
        previous=previous,
        part=part,
    )
    sink, lines, complete, found = Sink(sys.stdout, raw), _Lines(), True, False
    marks: dict[tuple[int, int], str] = {}
    for piece in pieces:
        found = True
        prefix = f"[{job}/{piece.task}] ".encode() if prefixed else b""
        if as_json:
            if piece.mark:
                marks[piece.task, piece.attempt] = piece.mark
            for source, line, continues in lines.of(piece):
                about = {"task": piece.task, "attempt": piece.attempt, "stream": source}
                about["line"] = line.decode(errors="replace")
                mark = marks.pop((piece.task, piece.attempt), None)
                notes = {"after_restart": mark, "continues": continues}
                output.print_json(about | {k: v for k, v in notes.items() if v}, one_line=True)
        elif piece.mark or not prefixed:
            sink.write(prefix + piece.shown)
        else:
            ends = {True: b" [continues]\n", False: b"\n"}
            sink.write(b"".join(prefix + line + ends[more] for _, line, more in lines.of(piece)))
        if piece.error:
            output.note(f"error: task {piece.task}: {piece.error}")
            complete = False
    if not found:
        output.note(f"Nothing has run yet: `tw job status {job}` says why.")
    exit_unless(complete)


def _has_several_tasks(job: str) -> bool:
    summary = client().jobs.summary(job)
    return max(summary.count, sum(summary.task_states.values())) > 1


def _previous_run(job: str, task: int | None, part: str | None) -> tuple[int, bool]:
    """Returns an attempt, and whether to read only its run that crashed last."""
    if task is None:
        raise BadInput("--previous needs --task")
    attempts = list(client().tasks.attempts(job, task, limit=2))
    for latest in attempts[:1]:
        run = next((each for each in latest.parts if each.name == part), None) if part else latest
        if run and (run.restarts or (run.state == "backoff" and run.exit_code is not None)):
            return latest.generation, True
    if len(attempts) < 2:
        raise Conflict(f"task {task} of job {job} has not crashed, and has no earlier attempt")
    return attempts[1].generation, False
