"""Entitlements and profiles."""

from collections.abc import Iterator

from ...schemas.plan import Plan
from ...schemas.views.common import Deleted
from ...schemas.views.pools import (
    EntitlementStatus,
    EntitlementView,
    LoanView,
    ProfileStatus,
    ProfileView,
    Recalled,
    Retried,
)
from .documents import AnyDocument, as_json
from .transport import Resource, segment


class Entitlements(Resource):
    def list(self) -> Iterator[EntitlementView]:
        return self._api.pages(EntitlementView, "/entitlements")

    def status(self, name: str) -> EntitlementStatus:
        return self._api.get(EntitlementStatus, f"/entitlements/{segment(name)}")

    def apply(self, spec: AnyDocument) -> Plan:
        return self._api.post(Plan, "/entitlements", as_json(spec))

    def loans(self, name: str) -> Iterator[LoanView]:
        return self._api.pages(LoanView, f"/entitlements/{segment(name)}/loans")

    def recall(
        self, name: str, *, deadline: str | None = None, keep_for: str | None = None
    ) -> Recalled:
        """`deadline` and `keep_for` are durations, such as `90s`."""
        given = {"deadline": deadline, "keep_for": keep_for}
        body = {key: span for key, span in given.items() if span is not None}
        return self._api.post(Recalled, f"/entitlements/{segment(name)}/recall", body)

    def delete(self, name: str) -> Deleted:
        return self._api.call(Deleted, "DELETE", f"/entitlements/{segment(name)}")


class Profiles(Resource):
    def list(self) -> Iterator[ProfileView]:
        return self._api.pages(ProfileView, "/profiles")

    def status(self, name: str) -> ProfileStatus:
        return self._api.get(ProfileStatus, f"/profiles/{segment(name)}")

    def apply(self, spec: AnyDocument) -> Plan:
        return self._api.post(Plan, "/profiles", as_json(spec))

    def retry(self, name: str) -> Retried:
        return self._api.post(Retried, f"/profiles/{segment(name)}/retry")

    def delete(self, name: str) -> Deleted:
        return self._api.call(Deleted, "DELETE", f"/profiles/{segment(name)}")
