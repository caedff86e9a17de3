"""Several documents at once. Later ones may refer to what earlier ones would create."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...schemas.base import Spec
from ...schemas.plan import JobPlan, Plan
from ...schemas.views.documents import Checked
from .transport import Resource

AnyDocument = Spec | Mapping[str, Any]


def as_json(document: AnyDocument) -> dict[str, Any]:
    return document.document() if isinstance(document, Spec) else dict(document)


class Documents(Resource):
    def check(
        self, documents: Iterable[AnyDocument], *, if_revisions: Mapping[str, int] | None = None
    ) -> None:
        """Raises what applying them would raise. Changes nothing."""
        body = {"documents": [*map(as_json, documents)], "if_revisions": dict(if_revisions or {})}
        self._api.post(Checked, "/documents/check", body)

    def plan(self, documents: Iterable[AnyDocument]) -> list[Plan]:
        """What applying them would do. A job's plan is a `JobPlan`."""
        body = {"documents": [*map(as_json, documents)]}
        plans, _ = self._api.json("POST", "/documents/plan", body, {})
        return [(JobPlan if each["kind"] == "job" else Plan)(**each) for each in plans]
