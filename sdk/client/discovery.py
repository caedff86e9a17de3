"""Where a job's healthy tasks are."""

import time
from collections.abc import Iterator

from ...schemas.errors import Unavailable
from ...schemas.messages.agent_api import Endpoints
from .jobs import job_path
from .transport import Resource

_LONG_POLL, _RETRY_PAUSE = 30.0, 1.0


class Discovery(Resource):
    def endpoints(self, job: str, *, version: str = "", wait: float = 0) -> Endpoints:
        """Returns the endpoints, after waiting up to `wait` seconds for a change from `version`."""
        return self._api.get(Endpoints, job_path(job, "/endpoints"), version=version, wait=wait)

    def watch(self, job: str) -> Iterator[Endpoints]:
        """Yields the endpoints now and on each change, even if the control plane restarts."""
        known = self.endpoints(job)
        yield known
        while True:
            try:
                latest = self.endpoints(job, version=known.version, wait=_LONG_POLL)
            except Unavailable:
                time.sleep(_RETRY_PAUSE)
                continue
            if latest.version != known.version:
                yield (known := latest)
