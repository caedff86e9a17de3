"""Notifications, and their destinations."""

from collections.abc import Iterator

from ...schemas.notification import DestinationView, NotificationView
from ...schemas.plan import Plan
from ...schemas.views.common import Deleted
from .documents import AnyDocument, as_json
from .transport import Resource, segment


class Notifications(Resource):
    def list(self) -> Iterator[NotificationView]:
        return self._api.pages(NotificationView, "/notifications")

    def apply(self, spec: AnyDocument) -> Plan:
        return self._api.post(Plan, "/notifications", as_json(spec))

    def delete(self, name: str) -> Deleted:
        return self._api.call(Deleted, "DELETE", f"/notifications/{segment(name)}")

    def destinations(self) -> Iterator[DestinationView]:
        return self._api.pages(DestinationView, "/destinations")

    def set_destination(self, name: str, url: str) -> DestinationView:
        return self._api.call(
            DestinationView, "PUT", f"/destinations/{segment(name)}", {"url": url}
        )

    def test_destination(self, name: str) -> DestinationView:
        return self._api.post(DestinationView, f"/destinations/{segment(name)}/test")

    def delete_destination(self, name: str) -> Deleted:
        return self._api.call(Deleted, "DELETE", f"/destinations/{segment(name)}")
