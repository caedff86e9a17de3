"""Several documents at once. Later ones may refer to what earlier ones would create."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...schemas.base import Spec
from ...schemas.plan import DocumentWarning, JobPlan, Plan
from ...schemas.views.documents import Checked
from ...schemas.views.maintenance import MaintenancePlan
from .transport import Resource

AnyDocument = Spec | Mapping[str, Any]
_PLANS: dict[str, type[Plan]] = {"job": JobPlan, "maintenance": MaintenancePlan}


def as_json(document: AnyDocument) -> dict[str, Any]:
    return document.to_apply() if isinstance(document, Spec) else dict(document)


class Documents(Resource):
    def check(
        self, documents: Iterable[AnyDocument], *, if_revisions: Mapping[str, int] | None = None
    ) -> list[DocumentWarning]:
        """Raises what applying them would raise, and returns the warnings. Changes nothing."""
        body = {"documents": [*map(as_json, documents)], "if_revisions": dict(if_revisions or {})}
        return self._api.post(Checked, "/documents/check", body).warnings

    def plan(self, documents: Iterable[AnyDocument]) -> list[Plan]:
        """What applying them would do. Jobs get a `JobPlan`, maintenances a `MaintenancePlan`."""
        body = {"documents": [*map(as_json, documents)]}
        plans, _ = self._api.json("POST", "/documents/plan", body, {})
        return [_PLANS.get(each["kind"], Plan)(**each) for each in plans]
