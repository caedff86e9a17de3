"""Recovery after a restore of the database."""

from collections.abc import Iterator

from ...schemas.views.recovery import Decided, RecoveryStatus, StrayView
from .transport import Resource


class Recovery(Resource):
    def status(self) -> RecoveryStatus:
        return self._api.get(RecoveryStatus, "/recovery")

    def finish(self) -> RecoveryStatus:
        """Ends the pause. The region then acts on what the restored database says."""
        return self._api.post(RecoveryStatus, "/recovery/finish")

    def strays(
        self, *, job: str | None = None, host: str | None = None, limit: int | None = None
    ) -> Iterator[StrayView]:
        return self._api.pages(StrayView, "/strays", limit, job=job, host=host)

    def adopt(
        self,
        job: str | None = None,
        task: int | None = None,
        *,
        host: str | None = None,
        all: bool = False,
    ) -> Decided:
        choice = {"job": job, "task": task, "host": host, "all": all}
        return self._api.post(Decided, "/strays/adopt", choice)

    def stop(
        self,
        job: str | None = None,
        task: int | None = None,
        *,
        host: str | None = None,
        all: bool = False,
    ) -> Decided:
        choice = {"job": job, "task": task, "host": host, "all": all}
        return self._api.post(Decided, "/strays/stop", choice)
