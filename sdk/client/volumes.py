"""Volumes. `move`, `back_up` and `restore` return at once; follow them with `work`."""

from collections.abc import Iterator, Sequence

from ...schemas.views.volumes import BackupView, VolumeView, WorkView
from .jobs import job_path
from .transport import Resource


class Volumes(Resource):
    def list(
        self, *, job: str | None = None, host: str | None = None, limit: int | None = None
    ) -> Iterator[VolumeView]:
        return self._api.pages(VolumeView, "/volumes", limit, job=job, host=host)

    def backups(
        self, job: str, task: int | None = None, *, limit: int | None = None
    ) -> Iterator[BackupView]:
        return self._api.pages(BackupView, job_path(job, "/backups"), limit, task=task)

    def move(self, job: str, task: int, to: str) -> WorkView:
        return self._api.post(WorkView, job_path(job, "/volumes/move"), {"task": task, "to": to})

    def back_up(self, job: str, task: int | None = None) -> Sequence[WorkView]:
        begun, _ = self._api.json("POST", job_path(job, "/volumes/backup"), {"task": task}, {})
        return [WorkView.model_validate(each) for each in begun]

    def restore(self, job: str, task: int, backup: str | None = None) -> WorkView:
        body = {"task": task, "backup": backup}
        return self._api.post(WorkView, job_path(job, "/volumes/restore"), body)

    def work(self, job: str, work: int) -> WorkView:
        return self._api.get(WorkView, job_path(job, f"/volumes/work/{work}"))
