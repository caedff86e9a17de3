"""Tasks: their attempts, their logs, and commands inside them."""

import base64
from collections.abc import Iterator, Sequence

from ...schemas.views.jobs import AttemptView, TaskView
from ...schemas.views.output import Output
from .jobs import job_path
from .transport import Resource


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
