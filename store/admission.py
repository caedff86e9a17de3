"""Whether a spec may become a job's next revision."""

from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict, Forbidden
from ..schemas.job import JobSpec
from ..schemas.tables.fleet import Entitlement
from ..schemas.tables.jobs import Job
from .db.database import Transaction
from .shard.jobs import spec_of


def admit(tx: Transaction, caller: Caller, spec: JobSpec, job: Job | None) -> None:
    caller.require_manager(spec.entitlement)
    if spec.regions:
        raise BadInput(
            f"job {spec.name} has `regions`, and JobRollout changes this region alone. "
            "Use `tw apply`, or POST /api/v1/global-rollouts"
        )
    if spec.host_mounts or spec.placement.whole_fleet:
        caller.require_admin("run a job on the whole fleet or mount a host's folders")
    entitlement = tx.get(Entitlement, spec.entitlement)
    if entitlement is None:
        raise BadInput(f"job {spec.name}: there is no entitlement {spec.entitlement}")
    if spec.volumes and not spec.movable and _borrows(tx, entitlement):
        raise BadInput(
            f"job {spec.name}: entitlement {spec.entitlement} runs on lent hosts, and a recall "
            "deletes their volumes. Mark each volume `movable: true`, or use another entitlement"
        )
    if job is None or is_forgotten(tx, job):
        return
    if not caller.may_manage(job.entitlement):
        raise Forbidden(f"the name {spec.name} is taken by a job of another entitlement")
    if job.goal == "delete" and not job.gone:
        raise Conflict(f"job {spec.name} is being deleted; apply it again once it is gone")
    present = spec_of(tx, job)
    if present.type != spec.type:
        how = "delete it first" + (" with --volumes" if present.volumes else "")
        raise Conflict(f"job {spec.name} is of type {present.type}; to change that, {how}")
    if _has_volumes(tx, job):
        _protect_volumes(tx, present, spec, entitlement)


def _borrows(tx: Transaction, entitlement: Entitlement) -> bool:
    pool = tx.get(Entitlement, entitlement.pool)
    return bool(pool and pool.spec.get("opportunistic"))


def is_forgotten(tx: Transaction, job: Job) -> bool:
    """Never deployed, or deleted with nothing kept: its name is free."""
    return job.revision == 0 or (job.gone and not _has_volumes(tx, job))


def _has_volumes(tx: Transaction, job: Job) -> bool:
    return bool(
        tx.value(
            "SELECT true FROM placements WHERE job = %(job)s AND volume_id != 0 LIMIT 1",
            job=job.name,
        )
    )


def _protect_volumes(
    tx: Transaction, present: JobSpec, spec: JobSpec, entitlement: Entitlement
) -> None:
    if dropped := sorted(present.volumes.keys() - spec.volumes.keys()):
        raise Conflict(
            f"job {spec.name} has data in the volume {dropped[0]}, which the new spec drops. "
            f"Keep it, or run `tw job delete {spec.name} --volumes` first"
        )
    pool = tx.value("SELECT pool FROM entitlements WHERE name = %(n)s", n=present.entitlement)
    if pool != entitlement.pool and not (present.movable and spec.movable):
        raise Conflict(
            f"job {spec.name} cannot change to the hosts of entitlement {spec.entitlement}: "
            "its volumes are not movable"
        )


def secret_versions(tx: Transaction, spec: JobSpec) -> dict[str, int]:
    """The latest version of each secret that the spec uses."""
    if not spec.secrets:
        return {}
    versions = dict(
        tx.tuples(
            "SELECT name, max(version) FROM secrets "
            "WHERE entitlement = %(entitlement)s AND name = ANY(%(names)s) GROUP BY name",
            entitlement=spec.entitlement,
            names=list(spec.secrets),
        )
    )
    for name in spec.secrets.keys() - versions.keys():
        raise BadInput(
            f"job {spec.name} uses the secret {name}, which entitlement {spec.entitlement} lacks. "
            f"Set it with `tw secret set {name} --entitlement {spec.entitlement}`"
        )
    return versions
