"""What a command would do to each task. Nothing is changed."""

from collections.abc import Iterable

from ...schemas.plan import DryRun
from .jobs import job_path
from .transport import Resource, segment


class DryRuns(Resource):
    """Each method takes the arguments of its command, and raises what that would raise."""

    def revert(self, job: str, to: int | None = None) -> DryRun:
        return self._post(job_path(job, "/revert"), {"to": to})

    def scale(self, job: str, count: int) -> DryRun:
        return self._post(job_path(job, "/scale"), {"count": count})

    def restart(self, job: str, task: int | None = None) -> DryRun:
        return self._post(job_path(job, "/restart"), {"task": task})

    def replace(self, job: str, task: int, *, discard_volume: bool = False) -> DryRun:
        body = {"task": task, "discard_volume": discard_volume}
        return self._post(job_path(job, "/replace"), body)

    def stop(self, job: str) -> DryRun:
        return self._post(job_path(job, "/stop"))

    def delete(self, job: str, *, volumes: bool = False) -> DryRun:
        return self._api.call(DryRun, "DELETE", f"/dry-run{job_path(job)}", volumes=volumes)

    def fence(self, host: str) -> DryRun:
        return self._post(f"/hosts/{segment(host)}/fence")

    def drain(
        self, hosts: Iterable[str], *, deadline: str | None = None, impact: str = "runtime_state"
    ) -> DryRun:
        return self._post("/drain", {"hosts": [*hosts], "deadline": deadline, "impact": impact})

    def release_brake(self) -> DryRun:
        return self._post("/failover/release")

    def _post(self, path: str, body: object = None) -> DryRun:
        return self._api.post(DryRun, f"/dry-run{path}", body)
