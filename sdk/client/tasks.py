"""Tasks: their attempts, their logs, and commands inside them."""

import base64
import builtins
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ...schemas.errors import BadInput
from ...schemas.messages.streams import StreamRequest, Terminal
from ...schemas.views.jobs import AttemptView, TaskView
from ...schemas.views.output import Output
from ...schemas.views.usage import TaskUsageView, UsagePoint
from .jobs import job_path
from .transport import Resource, segment

# Importing aiohttp takes longer than most commands do, so only a stream does it.
if TYPE_CHECKING:
    from .streams import TaskStream


class Tasks(Resource):
    def list(
        self,
        job: str,
        *,
        state: str | None = None,
        host: str | None = None,
        limit: int | None = None,
    ) -> Iterator[TaskView]:
        return self._api.pages(TaskView, job_path(job, "/tasks"), limit, state=state, host=host)

    def attempts(self, job: str, task: int, *, limit: int | None = None) -> Iterator[AttemptView]:
        """Newest first."""
        return self._api.pages(AttemptView, job_path(job, f"/tasks/{task:d}/attempts"), limit)

    def logs(
        self,
        job: str,
        task: int | None = None,
        *,
        attempt: int | None = None,
        tail: int | None = None,
        stream: str | None = None,
        follow: bool = False,
        previous: bool = False,
        part: str | None = None,
    ) -> Iterator[Output]:
        """Each attempt's last piece is `done`, and has an `error` if it could not be read."""
        options = {"attempt": attempt, "tail": tail, "stream": stream, "follow": follow}
        options |= {"previous": previous, "part": part}
        return self._api.lines(Output, "GET", job_path(job, "/logs"), task=task, **options)

    def run(
        self,
        job: str,
        task: int,
        command: Sequence[str],
        *,
        stdin: bytes = b"",
        timeout: float | None = None,
    ) -> Iterator[Output]:
        """The command starts when you iterate. The last piece has `exit_code` or `error`."""
        body = {
            "command": [*command],
            "stdin": base64.b64encode(stdin).decode(),
            "timeout": timeout,
        }
        return self._api.lines(Output, "POST", job_path(job, f"/tasks/{task:d}/exec"), body)

    def open(
        self,
        job: str,
        task: int,
        command: Sequence[str],
        *,
        terminal: Terminal | None = None,
        timeout: float | None = None,
        debug: bool = False,
    ) -> "TaskStream":
        """Starts a command with input of any size. With `debug` it runs in a copy of the task."""
        return self._stream(
            job,
            task,
            kind="debug" if debug else "exec",
            command=[*command],
            terminal=terminal,
            timeout=None if timeout is None else f"{timeout:f}s",
        )

    def upload(
        self, job: str, task: int, source: str | os.PathLike[str], destination: str
    ) -> builtins.list[str]:
        """Copies a local file or folder into the task, as `tw cp` does. Returns warnings."""
        from ...formats.archive import name_of
        from . import copies

        name = name_of(os.fspath(source))
        with self._stream(job, task, kind="upload", path=destination, name=name) as stream:
            return copies.upload(stream, os.fspath(source))

    def download(
        self, job: str, task: int, source: str, destination: str | os.PathLike[str]
    ) -> builtins.list[str]:
        """Copies a file or folder out of the task, as `tw cp` does. Returns warnings."""
        from . import copies

        with self._stream(job, task, kind="download", path=source) as stream:
            return copies.download(stream, source, os.fspath(destination))

    def _stream(self, job: str, task: int, **action: Any) -> "TaskStream":
        from .streams import TaskStream

        try:
            request = StreamRequest.model_validate(
                {"job": segment(job), "task": task, "action": action}
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise BadInput(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        return TaskStream(self._api, request)

    def usage(self, job: str, *, limit: int | None = None) -> Iterator[TaskUsageView]:
        return self._api.pages(TaskUsageView, job_path(job, "/usage"), limit)

    def usage_history(self, job: str, task: int) -> builtins.list[UsagePoint]:
        """The task's last hour on its present host, oldest first."""
        return [*self._api.pages(UsagePoint, job_path(job, f"/tasks/{task:d}/usage"))]
