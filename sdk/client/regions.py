"""Regions, and rollouts through them."""

from collections.abc import Sequence

from ...schemas.messages.regions import GlobalStatus, RegionRequest, RegionStatus, RegionView
from ...schemas.views.common import Deleted
from .documents import AnyDocument, as_json
from .transport import Resource, segment


class Regions(Resource):
    def list(self) -> Sequence[RegionView]:
        """The server's own region comes first."""
        return [*self._api.pages(RegionView, "/regions")]

    def add(self, name: str, url: str, token: str, *, authority: str = "") -> RegionView:
        body = {"url": url, "token": token, "authority": authority}
        return self._api.call(RegionView, "PUT", f"/regions/{segment(name)}", body)

    def remove(self, name: str) -> Deleted:
        return self._api.call(Deleted, "DELETE", f"/regions/{segment(name)}")

    def apply(self, spec: AnyDocument) -> GlobalStatus:
        """Starts a job with `regions` on its way. It is over when `status` has an end."""
        return self._api.post(GlobalStatus, "/global-rollouts", {"spec": as_json(spec)})

    def status(self, job: str, id: int | None = None) -> GlobalStatus:
        return self._api.get(GlobalStatus, f"/global-rollouts/{segment(job)}", id=id)

    def cancel(self, job: str) -> GlobalStatus:
        return self._api.post(GlobalStatus, f"/global-rollouts/{segment(job)}/cancel")

    def order(self, region: str, order: RegionRequest) -> RegionStatus:
        """What one region's `GlobalRollout` sends to another."""
        return self._api.post(RegionStatus, f"/regions/{segment(region)}/orders", order.document())
