"""How each kind of document is applied. To add a kind, add a row to `KINDS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..schemas.errors import BadInput
from .common import client
from .job_progress import describe_submission, watch_rollout
from .maintenance_progress import describe, watch_maintenance
from .progress import Watched
from .region import watch_regions

if TYPE_CHECKING:
    from ..schemas.plan import DocumentWarning, Plan

_DONE = {"create": "created", "update": "updated", "none": "unchanged"}


@dataclass(frozen=True)
class Applied:
    text: str
    # What --json prints, beside the document's kind and name.
    result: dict[str, Any]
    # What to wait for, if anything.
    watched: Watched | None = None
    warnings: Sequence["DocumentWarning"] = ()


@dataclass(frozen=True)
class Kind:
    # Takes the document and --if-revision.
    submit: Callable[[Any, int | None], Applied]
    # Documents of this kind do not depend on each other, so several are sent at once.
    concurrent: bool = False


def _job(spec: Any, if_revision: int | None) -> Applied:
    if spec.regions:
        return _globally(spec, if_revision)
    submission = client().jobs.apply(spec, if_revision=if_revision)
    text, result = describe_submission(submission), submission.model_dump(exclude={"warnings"})
    return Applied(text, result, watch_rollout(submission), submission.warnings)


def _globally(spec: Any, if_revision: int | None) -> Applied:
    if if_revision is not None:
        raise BadInput("--if-revision cannot be used with `regions`: each has its own revisions")
    begun = client().regions.apply(spec)
    order = ", then ".join(leg.region for leg in begun.regions)
    return Applied(f"rolls out in {order}", begun.model_dump(mode="json"), watch_regions(begun))


def _maintenance(spec: Any, _: int | None) -> Applied:
    applied = client().maintenances.apply(spec)
    status, changed = applied.status, applied.action != "none"
    text = f"{_DONE[applied.action]}; {describe(status)}"
    if status.ended_at and not changed:
        text += f". To run it again, first run `tw maintenance delete {status.name}`"
    idle = status.ended_at or status.state == "scheduled"
    result = applied.model_dump(mode="json") | {"changed": changed}
    return Applied(text, result, None if idle else watch_maintenance(status))


def _applied_immediately(plan: "Plan") -> Applied:
    result = plan.model_dump(mode="json", exclude={"warnings"}) | {"changed": plan.action != "none"}
    return Applied("; ".join([_DONE[plan.action], *plan.notes]), result, None, plan.warnings)


# In the order in which they are applied.
KINDS: dict[str, Kind] = {
    "profile": Kind(lambda spec, _: _applied_immediately(client().profiles.apply(spec))),
    "entitlement": Kind(lambda spec, _: _applied_immediately(client().entitlements.apply(spec))),
    "notification": Kind(lambda spec, _: _applied_immediately(client().notifications.apply(spec))),
    "job": Kind(_job, concurrent=True),
    "maintenance": Kind(_maintenance),
}
