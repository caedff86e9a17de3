"""Whether a spec may become a job's next revision."""

from collections.abc import Mapping

from ...schemas.errors import BadInput, Conflict, Forbidden
from ...schemas.job import JobSpec
from ..gate.state import JobState
from . import privacy
from .model import Context


def admit(
    state: JobState, context: Context, spec: JobSpec, secrets: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Returns the versions of the secrets to run it with: those given, or else the latest."""
    _check_spec(context, spec)
    if not state.is_forgotten:
        _check_change(state, context, spec)
    privacy.check(state, context, spec)
    return _secret_versions(context, spec, secrets or {})


def _check_spec(context: Context, spec: JobSpec) -> None:
    context.caller.require_manager(spec.entitlement)
    if spec.regions:
        raise BadInput(
            f"job {spec.name} has `regions`, and JobRollout changes this region alone. "
            "Use `tw apply`, or POST /api/v1/global-rollouts"
        )
    if spec.host_mounts or spec.placement.whole_fleet:
        context.caller.require_admin("run a job on the whole fleet or mount a host's folders")
    if spec.capabilities and spec.capabilities.add:
        context.caller.require_admin("add a capability to a job")
    for name, job in sorted(context.taken_names.items()):
        raise Conflict(
            f"job {spec.name}: in entitlement {spec.entitlement}, {name} is already a name of "
            f"job {job}. Choose another, or take it from that job first"
        )
    if spec.entitlement not in context.entitlements:
        raise BadInput(f"job {spec.name}: there is no entitlement {spec.entitlement}")
    if spec.volumes and not spec.movable and context.entitlements[spec.entitlement].borrows:
        raise BadInput(
            f"job {spec.name}: entitlement {spec.entitlement} runs on lent hosts, and a recall "
            "deletes their volumes. Mark each volume `movable: true`, or use another entitlement"
        )


def _check_change(state: JobState, context: Context, spec: JobSpec) -> None:
    job, present = state.job, state.spec
    if not context.caller.may_manage(job.entitlement):
        raise Forbidden(f"the name {spec.name} is taken by a job of another entitlement")
    if job.goal == "delete" and not job.gone:
        raise Conflict(f"job {spec.name} is being deleted; apply it again once it is gone")
    if present.type != spec.type:
        how = "delete it first" + (" with --volumes" if present.volumes else "")
        raise Conflict(f"job {spec.name} is of type {present.type}; to change that, {how}")
    if not state.has_volumes:
        return
    if dropped := sorted(present.volumes.keys() - spec.volumes.keys()):
        raise Conflict(
            f"job {spec.name} has data in the volume {dropped[0]}, which the new spec drops. "
            f"Keep it, or run `tw job delete {spec.name} --volumes` first"
        )
    changes_hosts = state.pools[present.entitlement] != context.entitlements[spec.entitlement].pool
    if changes_hosts and not (present.movable and spec.movable):
        raise Conflict(
            f"job {spec.name} cannot change to the hosts of entitlement {spec.entitlement}: "
            "its volumes are not movable"
        )


def _secret_versions(context: Context, spec: JobSpec, wanted: Mapping[str, int]) -> dict[str, int]:
    known = context.entitlements[spec.entitlement].secrets
    for_controller = spec.controller.secrets_needed() if spec.controller else set()
    for name in sorted((spec.secrets.keys() | for_controller) - known.keys()):
        raise BadInput(
            f"job {spec.name} uses the secret {name}, which entitlement {spec.entitlement} lacks. "
            f"Set it with `tw secret set {name} --entitlement {spec.entitlement}`"
        )
    # A secret that was deleted and set again has only its new values.
    return {
        name: wanted[name] if wanted.get(name) in known[name] else max(known[name])
        for name in spec.secrets
    }
