"""Entitlements and profiles: planning, applying and deleting them. Admins only."""

from typing import Any, Literal

from ..planning.diff import changed_fields
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict, NotFound
from ..schemas.plan import Plan
from ..schemas.pool import EntitlementSpec, ProfileSpec
from ..schemas.tables.fleet import Entitlement, Profile
from ..schemas.units import format_bytes
from . import shards
from .database import Transaction


def _plan(spec: EntitlementSpec | ProfileSpec, stored: dict[str, Any] | None) -> Plan:
    before = type(spec).model_validate(stored).document() if stored else {}
    changes = changed_fields(before, spec.document())
    action: Literal["create", "update", "none"] = "update" if changes else "none"
    return Plan(
        kind=spec.kind, name=spec.name, action=action if stored else "create", changes=changes
    )


def plan_entitlement(tx: Transaction, caller: Caller, spec: EntitlementSpec) -> Plan:
    caller.require_admin("change an entitlement")
    present = tx.get(Entitlement, spec.name)
    plan = _plan(spec, present.spec if present else None)
    if spec.profile and tx.get(Profile, spec.profile) is None:
        raise BadInput(f"entitlement {spec.name}: there is no profile {spec.profile}")
    if spec.share:
        shared = tx.get(Entitlement, spec.share)
        if shared is None:
            raise BadInput(
                f"entitlement {spec.name}: there is no entitlement {spec.share} to share"
            )
        if shared.pool != shared.name:
            raise BadInput(
                f"{spec.share} has no hosts of its own to share: it runs on {shared.pool}'s"
            )
    if present:
        _check_change(tx, present, spec)
    return plan


def _check_change(tx: Transaction, present: Entitlement, spec: EntitlementSpec) -> None:
    before = EntitlementSpec.model_validate(present.spec)
    changes_hosts = (before.share, before.opportunistic) != (spec.share, spec.opportunistic)
    if changes_hosts and (user := _dependant(tx, present)):
        raise Conflict(
            f"entitlement {spec.name} cannot change `share` or `opportunistic` while {user}. "
            "Make a new entitlement and move the jobs to it"
        )
    quota = spec.quota
    for limit, used, amount in (
        (quota.hosts, present.hosts_used - _idle_hosts(tx, spec.name), "{} hosts"),
        (quota.cpu, present.cpu_used / 1000, "{:g} cores"),
        (quota.memory, present.memory_used, format_bytes(present.memory_used) + " of memory"),
    ):
        if limit is not None and used > limit:
            raise Conflict(
                f"entitlement {spec.name} uses {amount.format(used)}, more than its new quota. "
                "Shrink its jobs first"
            )


def _idle_hosts(tx: Transaction, name: str) -> int:
    return int(tx.value("SELECT count(*) FROM hosts WHERE owner = %(n)s AND offered", n=name))


def _dependant(tx: Transaction, entitlement: Entitlement) -> str | None:
    found: str | None = tx.value(
        """SELECT 'job ' || name || ' is in it' FROM jobs j WHERE entitlement = %(name)s
            AND (NOT gone OR EXISTS (SELECT FROM tasks WHERE job = j.name))
        UNION ALL SELECT 'entitlement ' || name || ' shares it' FROM entitlements
            WHERE pool = %(name)s AND name != %(name)s
        UNION ALL SELECT 'it has tasks' WHERE %(cpu)s > 0 LIMIT 1""",
        name=entitlement.name,
        cpu=entitlement.cpu_used,
    )
    return found


def apply_entitlement(tx: Transaction, caller: Caller, spec: EntitlementSpec) -> Plan:
    present = tx.get(Entitlement, spec.name, lock=True)
    plan = plan_entitlement(tx, caller, spec)
    if plan.action == "none":
        return plan
    entitlement = present or Entitlement(name=spec.name, pool="", shard=shards.least_loaded(tx))
    entitlement.spec, entitlement.pool = spec.document(), spec.share or spec.name
    tx.save(entitlement)
    _record(tx, caller, plan, entitlement=spec.name)
    waiting = tx.values(
        "SELECT j.name FROM jobs j JOIN entitlements e ON e.name = j.entitlement "
        "WHERE %(name)s IN (e.name, e.pool) AND j.waiting_since IS NOT NULL",
        name=spec.name,
    )
    tx.wake("job", waiting)
    return plan


def delete_entitlement(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete an entitlement")
    entitlement = tx.get(Entitlement, name, lock=True)
    if entitlement is None:
        raise NotFound(f"there is no entitlement {name}")
    if name == "default":
        raise Conflict("the entitlement default cannot be deleted; give it a quota of 0 instead")
    if user := _dependant(tx, entitlement) or (entitlement.hosts_used and "it has hosts"):
        raise Conflict(f"entitlement {name} cannot be deleted while {user}")
    # A later team of the same name inherits nothing.
    tx.execute("DELETE FROM secrets WHERE entitlement = %(name)s", name=name)
    tx.execute(
        "UPDATE tokens SET revoked_at = %(now)s WHERE entitlement = %(name)s AND revoked_at IS NULL",
        now=tx.now,
        name=name,
    )
    tx.execute("UPDATE jobs SET entitlement = 'default' WHERE entitlement = %(name)s", name=name)
    tx.execute("DELETE FROM entitlements WHERE name = %(name)s", name=name)
    tx.record("entitlement.deleted", f"deleted entitlement {name}", author=caller.name)


def plan_profile(tx: Transaction, caller: Caller, spec: ProfileSpec) -> Plan:
    caller.require_admin("define a profile")
    present = tx.get(Profile, spec.name)
    return _plan(spec, present.spec if present else None)


def apply_profile(tx: Transaction, caller: Caller, spec: ProfileSpec) -> Plan:
    profile = tx.get(Profile, spec.name, lock=True) or Profile(name=spec.name, version=0)
    plan = plan_profile(tx, caller, spec)
    if plan.action != "none":
        profile.spec, profile.version = spec.document(), profile.version + 1
        tx.save(profile)
        _record(tx, caller, plan)
    return plan


def delete_profile(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete a profile")
    if user := tx.value("SELECT name FROM entitlements WHERE spec ->> 'profile' = %(n)s", n=name):
        raise Conflict(f"entitlement {user} uses the profile {name}")
    if not tx.execute("DELETE FROM profiles WHERE name = %(name)s", name=name):
        raise NotFound(f"there is no profile {name}")
    tx.record("profile.deleted", f"deleted profile {name}", author=caller.name)


def _record(tx: Transaction, caller: Caller, plan: Plan, entitlement: str | None = None) -> None:
    tx.record(
        f"{plan.kind}.applied",
        f"{plan.action}d {plan.kind} {plan.name}",
        author=caller.name,
        entitlement=entitlement,
        data={"changes": [change.model_dump() for change in plan.changes]},
    )
