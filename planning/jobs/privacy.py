"""What a job may do across entitlements.

Using another entitlement's job, moving to another entitlement, and taking a name that another
entitlement's jobs still use are each a warning. Each is refused if that entitlement is private.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ...schemas.errors import Forbidden
from ...schemas.job import JobSpec
from ...schemas.job_warnings import used_jobs
from ...schemas.mistakes import Location
from ...schemas.plan import DocumentWarning
from ..diff import name_some
from ..gate.state import JobState
from .model import Context


@dataclass(frozen=True)
class _Crossing:
    field: Location
    what: str
    # The other entitlement, unless it is unknown or has no say.
    other: str | None


def check(state: JobState, context: Context, spec: JobSpec) -> None:
    for each in _crossings(state, context, spec):
        if each.other in context.private:
            raise Forbidden(f"job {spec.name}: {each.what}, which is private")


def warnings(state: JobState, context: Context, spec: JobSpec) -> list[DocumentWarning]:
    found = _crossings(state, context, spec)
    return [DocumentWarning.about(spec, each.field, each.what) for each in found]


def _crossings(state: JobState, context: Context, spec: JobSpec) -> Iterator[_Crossing]:
    def title(entitlement: str) -> str:
        known = context.caller.may_read(entitlement)
        return f"entitlement {entitlement}" if known else "another entitlement"

    for name, field in used_jobs(spec).items() if context.owners else ():
        if name not in context.owners:
            continue
        if (owner := context.owners[name]) is None:
            what = f"it uses job {name}, whose entitlement is unknown while its database is down"
            yield _Crossing(field, what, None)
        elif owner != spec.entitlement:
            yield _Crossing(field, f"it uses job {name} of {title(owner)}", owner)
    if not state.is_forgotten and (present := state.spec.entitlement) != spec.entitlement:
        what = f"this moves it to entitlement {spec.entitlement} from {title(present)}"
        yield _Crossing(("entitlement",), what, None if _undoes_move(state, spec) else present)
    if (former := context.former_owner) and former.users:
        team = former.entitlement
        users = name_some(former.users) if context.caller.may_read(team) else "jobs"
        what = f"the name was a deleted job's, and is still used by {users} of {title(team)}"
        yield _Crossing(("name",), what, team)


def _undoes_move(state: JobState, spec: JobSpec) -> bool:
    """A move into a private entitlement that has not succeeded may be reverted."""
    stable = state.job.stable_revision
    return stable is not None and state.revisions[stable].spec.entitlement == spec.entitlement
