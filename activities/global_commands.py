"""Starting, planning and cancelling global rollouts."""

import uuid

from ..formats.documents import parse_job
from ..planning import regions as planning
from ..planning.diff import changed_fields
from ..schemas import names
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict, Forbidden
from ..schemas.job import JobSpec
from ..schemas.messages.regions import GlobalProgress, GlobalStatus
from ..schemas.plan import DocumentWarning, JobPlan
from ..schemas.tables.regions import GlobalRollout
from ..schemas.units import format_duration
from ..store.db import Transaction
from ..store.directory import global_rollouts, peers
from . import job_commands
from .dry_runs import plan_job


def admit(tx: Transaction, caller: Caller, local: str, spec: JobSpec) -> list[DocumentWarning]:
    """Checks what this region can check. The others check the spec when they receive it."""
    caller.require_manager(spec.entitlement)
    if not spec.regions:
        raise BadInput(f"job {spec.name} has no `regions`")
    known = [each.name for each in peers.list_regions(tx, caller, local)]
    warnings = []
    for region in spec.regions:
        if region.name not in known:
            raise BadInput(
                f"job {spec.name}: there is no region {region.name}, only {', '.join(known)}. "
                f"An admin can add it with `tw region add {region.name} --url URL`"
            )
        regional = parse_job(planning.regional_spec(spec, region))
        if region.name == local:
            warnings = job_commands.check_apply(tx, caller, regional)
    latest = global_rollouts.latest(tx, spec.name)
    if latest and latest.ended_at is None and not caller.may_manage(latest.entitlement):
        raise Forbidden(f"the name {spec.name} is taken by a job of another entitlement")
    return warnings


def plan(tx: Transaction, caller: Caller, local: str, spec: JobSpec) -> JobPlan:
    admit(tx, caller, local, spec)
    last = global_rollouts.latest(tx, spec.name, spec.entitlement)
    here = next((each for each in spec.regions if each.name == local), None)
    if here:
        found = plan_job(tx, caller, parse_job(planning.regional_spec(spec, here)))
        found.notes.append(f"the changes and tasks above are those of {local}")
    else:
        changes = changed_fields(_spec_of(last).document(), spec.document()) if last else []
        found = JobPlan(name=spec.name, action="none" if last else "create", changes=changes)
    if found.action == "none" and not _is_proven(last, spec):
        found.action = "update"
    for number, stage in enumerate(planning.new_progress(spec, proven=False).regions, 1):
        bake = f", then bake for {format_duration(stage.bake)}" if stage.bake else ""
        found.notes.append(f"{number}. {stage.region}: {stage.count} task(s){bake}")
    undo = "reverts the earlier regions" if spec.update.auto_revert else "reverts nothing"
    found.notes.append(f"a failure stops it and {undo}")
    return found


def start(tx: Transaction, caller: Caller, local: str, spec: JobSpec) -> GlobalStatus:
    """Supersedes a global rollout that is under way, unless that one has the same spec."""
    global_rollouts.lock(tx, spec.name)
    admit(tx, caller, local, spec)
    last = global_rollouts.latest(tx, spec.name)
    if last and last.ended_at is None:
        progress = GlobalProgress.model_validate(last.journey)
        if progress.state == "running" and _spec_of(last) == spec:
            return global_rollouts.status_of(last)
        progress = planning.call_off(progress, f"{caller.name} applied the job again")
        progress.state = "superseded"
        global_rollouts.save(tx, last, progress, caller.name)
    row = GlobalRollout(
        job=spec.name,
        entitlement=spec.entitlement,
        spec=spec.to_apply(),
        author=caller.name,
        by_admin=caller.role == "admin",
        nonce=uuid.uuid4().hex,
        journey=planning.new_progress(spec, proven=_is_proven(last, spec)).model_dump(),
        started_at=tx.now,
    )
    order = ", ".join(each.name for each in spec.regions)
    global_rollouts.add(tx, row, f"began a rollout through {order}")
    return global_rollouts.status_of(row)


def _spec_of(rollout: GlobalRollout) -> JobSpec:
    return JobSpec.model_validate(rollout.spec)


def _is_proven(last: GlobalRollout | None, spec: JobSpec) -> bool:
    """Whether this spec has already been rolled out in all its regions."""
    return bool(last and _spec_of(last) == spec and last.journey["state"] == "succeeded")


def cancel(tx: Transaction, caller: Caller, job: str) -> GlobalStatus:
    global_rollouts.lock(tx, job)
    row = global_rollouts.require(tx, caller, job)
    caller.require_manager(row.entitlement)
    if row.ended_at is not None:
        raise Conflict(f"job {job} has no global rollout under way")
    progress = GlobalProgress.model_validate(row.journey)
    progress = planning.call_off(progress, f"{caller.name} cancelled it")
    global_rollouts.save(tx, row, progress, caller.name)
    tx.signal(names.GLOBAL_ROLLOUT, job)
    return global_rollouts.status_of(row)
