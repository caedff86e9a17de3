"""Jobs and rollouts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...schemas.base import Spec
from ...schemas.errors import Unavailable
from ...schemas.messages.rollout import Submission
from ...schemas.views.jobs import (
    Approved,
    HistoryEntry,
    JobStatus,
    JobSummary,
    OperationView,
    RevisionView,
    RolloutView,
)
from .documents import as_json
from .polling import polls
from .transport import Resource, segment


def job_path(job: str, rest: str = "") -> str:
    return f"/jobs/{segment(job)}{rest}"


def is_done(job: JobSummary) -> bool:
    """True if nothing is pending and, for a batch job, every task has finished."""
    unfinished = job.task_states.keys() - {"succeeded", "failed"}
    runs = job.type == "batch" and job.state not in ("stopped", "deleted")
    return job.settled and not (runs and unfinished)


class Jobs(Resource):
    """A command returns once it is recorded. `wait` waits for its effect."""

    def list(
        self,
        *,
        entitlement: str | None = None,
        type: str | None = None,
        state: str | None = None,
        prefix: str | None = None,
        labels: Sequence[str] = (),
        search: str | None = None,
        waiting: bool = False,
        deleted: bool = False,
        limit: int | None = None,
    ) -> Iterator[JobSummary]:
        """Each of `labels` is `NAME` or `NAME=VALUE`, and all must match."""
        return self._api.pages(
            JobSummary,
            "/jobs",
            limit,
            entitlement=entitlement,
            type=type,
            state=state,
            prefix=prefix,
            label=[*labels] or None,
            search=search,
            waiting=waiting,
            deleted=deleted,
        )

    def status(self, job: str, *, limit: int | None = None) -> JobStatus:
        return self._api.get(JobStatus, job_path(job), limit=limit)

    def summary(self, job: str) -> JobSummary:
        return self._api.get(JobSummary, job_path(job, "/summary"))

    def operations(self, job: str, *, limit: int | None = None) -> Iterator[OperationView]:
        return self._api.pages(OperationView, job_path(job, "/operations"), limit)

    def history(self, job: str, *, limit: int | None = None) -> Iterator[HistoryEntry]:
        return self._api.pages(HistoryEntry, job_path(job, "/history"), limit)

    def revision(self, job: str, number: int) -> RevisionView:
        return self._api.get(RevisionView, job_path(job, f"/revisions/{number:d}"))

    def apply(
        self, spec: Spec | Mapping[str, Any], *, if_revision: int | None = None
    ) -> Submission:
        body = {"spec": as_json(spec), "if_revision": if_revision}
        return self._api.post(Submission, "/jobs", body)

    def revert(self, job: str, to: int | None = None) -> Submission:
        return self._api.post(Submission, job_path(job, "/revert"), {"to": to})

    def scale(self, job: str, count: int) -> JobSummary:
        return self._command(job, "scale", {"count": count})

    def restart(self, job: str, task: int | None = None) -> JobSummary:
        return self._command(job, "restart", {"task": task})

    def replace(self, job: str, task: int, *, discard_volume: bool = False) -> JobSummary:
        return self._command(job, "replace", {"task": task, "discard_volume": discard_volume})

    def stop(self, job: str) -> JobSummary:
        return self._command(job, "stop")

    def start(self, job: str) -> JobSummary:
        return self._command(job, "start")

    def pause(self, job: str) -> JobSummary:
        return self._command(job, "pause")

    def resume(self, job: str) -> JobSummary:
        return self._command(job, "resume")

    def promote(self, job: str) -> JobSummary:
        return self._command(job, "promote")

    def abort(self, job: str) -> JobSummary:
        return self._command(job, "abort")

    def delete(self, job: str, *, volumes: bool = False) -> JobSummary:
        return self._api.call(JobSummary, "DELETE", job_path(job), volumes=volumes)

    def approve(self, job: str, operations: Sequence[str] = ()) -> Approved:
        return self._api.post(Approved, job_path(job, "/approve"), {"operations": [*operations]})

    def wait(self, job: str, timeout: float | None = None) -> JobSummary:
        """Waits until `is_done`, even if the control plane restarts. Check the result's state."""
        started = time.monotonic()
        for _ in polls(timeout):
            with suppress(Unavailable):
                if is_done(summary := self.summary(job)):
                    return summary
        raise TimeoutError(f"job {job} is not done after {time.monotonic() - started:.0f} s")

    def _command(self, job: str, command: str, body: Any = None) -> JobSummary:
        return self._api.post(JobSummary, job_path(job, f"/{command}"), body)


class Rollouts(Resource):
    def list(
        self, *, job: str | None = None, under_way: bool = False, limit: int | None = None
    ) -> Iterator[RolloutView]:
        return self._api.pages(RolloutView, "/rollouts", limit, job=job, under_way=under_way)

    def get(self, rollout: int) -> RolloutView:
        return self._api.get(RolloutView, f"/rollouts/{rollout:d}")
