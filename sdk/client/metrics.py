"""Metrics for the autoscaler."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from ...schemas.views.metrics import MAX_SAMPLES, Pushed, ScalingChart, SourceView
from .transport import Resource, segment

# Well below what a server takes in one request.
_BATCH = MAX_SAMPLES // 2


class Metrics(Resource):
    def push(self, job: str, name: str, value: float) -> Pushed:
        """Reports the job's total demand now."""
        return self._api.post(Pushed, _path(job, name), {"value": value})

    def load(self, job: str, name: str, samples: Sequence[tuple[datetime, float]]) -> Pushed:
        """Loads past demand, for the forecast. Safe to repeat."""
        total = Pushed(recorded=0, too_old=0)
        # Send the newest first. If they are refused for being in the future, nothing is stored.
        rows = [{"at": at.isoformat(), "value": value} for at, value in sorted(samples)[::-1]]
        for start in range(0, len(rows), _BATCH):
            done = self._api.post(Pushed, _path(job, name), {"samples": rows[start:][:_BATCH]})
            total.recorded += done.recorded
            total.too_old += done.too_old
        return total

    def chart(self, job: str, span: float | None = None) -> ScalingChart:
        return self._api.get(ScalingChart, f"/jobs/{segment(job)}/autoscale", span=span)

    def sources(self) -> Iterator[SourceView]:
        return self._api.pages(SourceView, "/metric-sources")

    def add_source(self, name: str, url: str) -> SourceView:
        return self._api.call(SourceView, "PUT", f"/metric-sources/{segment(name)}", {"url": url})

    def remove_source(self, name: str) -> SourceView:
        return self._api.call(SourceView, "DELETE", f"/metric-sources/{segment(name)}")


def _path(job: str, name: str) -> str:
    return f"/jobs/{segment(job)}/metrics/{segment(name)}"
