"""Entitlements and profiles: planning, applying and deleting them. Admins only."""

from typing import Any, Literal

from ...planning.diff import changed_fields
from ...planning.profiles import batch_size
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, NotFound
from ...schemas.messages.pool_steps import HANDOFF_WAKE, SWITCH_WAKE
from ...schemas.plan import Plan
from ...schemas.pool import EntitlementSpec, ProfileSpec
from ...schemas.tables.fleet import Entitlement, Profile
from ...schemas.units import format_bytes
from ..db.database import Transaction
from ..directory import shards
from ..gate.ledger import Ledger
from . import profile_failures

_MOST_NAMED = 8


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
        plan.notes += _consequences(tx, EntitlementSpec.model_validate(present.spec), spec)
    return plan


def _consequences(tx: Transaction, before: EntitlementSpec, spec: EntitlementSpec) -> list[str]:
    notes = _switch_notes(tx, spec.name) if before.profile != spec.profile else []
    if before.require != spec.require:
        notes.append("`require` holds for tasks that are placed from now on; none is moved")
    spare = _spare_hosts(tx, spec.name)
    if before.lend and not spec.lend and spare:
        notes.append(f"its idle and lent hosts go back to the free pool: {_listed(spare)}")
    elif given_up := spare[: _beyond_quota(tx, spec)]:
        notes.append(f"hosts beyond its quota go back to the free pool: {_listed(given_up)}")
    return notes


def _switch_notes(tx: Transaction, pool: str) -> list[str]:
    kept = "coalesce(h.lent_to, h.owner) = %(pool)s AND %(pool)s IN (h.owner, h.lent_to)"
    names = tx.values(f"SELECT name FROM hosts h WHERE {kept} ORDER BY name", pool=pool)
    jobs = tx.values(
        "SELECT DISTINCT p.job FROM hosts h JOIN placements p ON p.host = h.name "
        f"WHERE {kept} AND p.tenant AND p.shape != '' ORDER BY p.job",
        pool=pool,
    )
    notes = []
    if names:
        pace = batch_size(len(names))
        notes.append(f"switches entitlement {pool}'s hosts, {pace} at a time: {_listed(names)}")
    if jobs:
        notes.append(f"moves or restarts the tasks of these jobs, as they allow: {_listed(jobs)}")
    return notes


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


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
        (quota.hosts, present.hosts_used - len(_spare_hosts(tx, spec.name)), "{} hosts"),
        (quota.cpu, present.cpu_used / 1000, "{:g} cores"),
        (quota.memory, present.memory_used, format_bytes(present.memory_used) + " of memory"),
    ):
        if limit is not None and used > limit:
            raise Conflict(
                f"entitlement {spec.name} uses {amount.format(used)}, more than its new quota. "
                "Shrink its jobs first"
            )


def _spare_hosts(tx: Transaction, name: str) -> list[str]:
    """Hosts that it owns and does not use, those that it would miss least first."""
    return tx.values(
        "SELECT name FROM hosts WHERE owner = %(name)s AND (tenants = 0 OR lent_to IS NOT NULL) "
        "ORDER BY closed = 'recalled', lent_to IS NULL, NOT offered, name",
        name=name,
    )


def _beyond_quota(tx: Transaction, spec: EntitlementSpec) -> int:
    used = tx.value("SELECT hosts_used FROM entitlements WHERE name = %(n)s", n=spec.name) or 0
    allowed = 0 if spec.share or spec.opportunistic else spec.quota.hosts
    return 0 if allowed is None else max(0, used - allowed)


def _give_up_spares(tx: Transaction, name: str, most: int | None = None) -> None:
    """A loan of such a host goes on, as one of the free pool's."""
    names = _spare_hosts(tx, name)[:most]
    ledger = Ledger(tx)
    ledger.lock_hosts(names)
    for host in ledger.hosts.values():
        ledger.owners.disown(host.ownership)
    ledger.commit()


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
    if spec.profile:
        # Keeps the profile from being deleted meanwhile.
        tx.execute("SELECT FROM profiles WHERE name = %(name)s FOR KEY SHARE", name=spec.profile)
    present = tx.get(Entitlement, spec.name, lock=True)
    plan = plan_entitlement(tx, caller, spec)
    if plan.action == "none":
        return plan
    entitlement = present or Entitlement(name=spec.name, pool="")
    before = EntitlementSpec.model_validate(present.spec) if present else spec
    entitlement.spec, entitlement.pool = spec.document(), spec.share or spec.name
    shards.assign(tx, entitlement)
    tx.save(entitlement)
    _record(tx, caller, plan, entitlement=spec.name)
    _give_up_spares(tx, spec.name, _beyond_quota(tx, spec))
    if before.profile != spec.profile:
        tx.wake(SWITCH_WAKE, spec.name)
        _forgive_if_unused(tx, before.profile)
    if before.lend != spec.lend:
        tx.wake(HANDOFF_WAKE, spec.name)
    profile_failures.wake_waiting_jobs(tx, [spec.name])
    return plan


def _forgive_if_unused(tx: Transaction, profile: str | None) -> None:
    if profile and not profile_failures.users_of(tx, profile):
        profile_failures.forgive(tx, profile)


def delete_entitlement(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete an entitlement")
    entitlement = tx.get(Entitlement, name, lock=True)
    if entitlement is None:
        raise NotFound(f"there is no entitlement {name}")
    if name == "default":
        raise Conflict("the entitlement default cannot be deleted; give it a quota of 0 instead")
    if user := _dependant(tx, entitlement):
        raise Conflict(f"entitlement {name} cannot be deleted while {user}")
    _give_up_spares(tx, name)
    if tx.value("SELECT hosts_used FROM entitlements WHERE name = %(name)s", name=name):
        raise Conflict(f"entitlement {name} cannot be deleted while it has hosts")
    # A later team of the same name inherits nothing.
    tx.execute("DELETE FROM secrets WHERE entitlement = %(name)s", name=name)
    tx.execute(
        "UPDATE tokens SET revoked_at = %(now)s "
        "WHERE entitlement = %(name)s AND revoked_at IS NULL",
        now=tx.now,
        name=name,
    )
    tx.execute("UPDATE jobs SET entitlement = 'default' WHERE entitlement = %(name)s", name=name)
    tx.execute("DELETE FROM entitlements WHERE name = %(name)s", name=name)
    tx.execute("DELETE FROM host_time WHERE entitlement = %(name)s", name=name)
    tx.execute("DELETE FROM host_counts WHERE entitlement = %(name)s", name=name)
    for party in ("lender", "borrower"):
        tx.execute(
            f"UPDATE loans SET {party} = {party} || ' (deleted)' WHERE {party} = %(name)s",
            name=name,
        )
    _forgive_if_unused(tx, entitlement.spec.get("profile"))
    tx.record("entitlement.deleted", f"deleted entitlement {name}", author=caller.name)


def plan_profile(tx: Transaction, caller: Caller, spec: ProfileSpec) -> Plan:
    caller.require_admin("define a profile")
    present = tx.get(Profile, spec.name)
    plan = _plan(spec, present.spec if present else None)
    if plan.action == "update":
        for pool in profile_failures.users_of(tx, spec.name):
            plan.notes += _switch_notes(tx, pool)
        if plan.notes and any(change.path.startswith("kernel_args") for change in plan.changes):
            plan.notes.append("each of those hosts reboots, for its kernel arguments")
    return plan


def apply_profile(tx: Transaction, caller: Caller, spec: ProfileSpec) -> Plan:
    profile = tx.get(Profile, spec.name, lock=True) or _new_profile(tx, spec.name)
    # A host that is joining one of these right now is seen by the switch, or sees the new version.
    profile_failures.users_of(tx, spec.name, lock=True)
    plan = plan_profile(tx, caller, spec)
    if plan.action != "none":
        profile.spec, profile.version = spec.document(), profile.version + 1
        tx.save(profile)
        profile_failures.forgive(tx, spec.name)
        _record(tx, caller, plan)
    return plan


def _new_profile(tx: Transaction, name: str) -> Profile:
    """A host may still have a deleted profile of this name, which must not pass for the new one."""
    last = tx.value("SELECT max(version) FROM host_setups WHERE profile = %(name)s", name=name)
    return Profile(name=name, version=last or 0)


def retry_profile(tx: Transaction, caller: Caller, name: str) -> list[str]:
    """Takes back the hosts that it set aside and lifts its halt. Returns where it had failed."""
    caller.require_fleet_operator("retry a profile")
    if tx.get(Profile, name) is None:
        raise NotFound(f"there is no profile {name}")
    failed = profile_failures.forgive(tx, name)
    tx.record("profile.retried", f"had profile {name} tried again", author=caller.name)
    return sorted(failed)


def delete_profile(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete a profile")
    tx.get(Profile, name, lock=True)
    if user := tx.value("SELECT name FROM entitlements WHERE spec ->> 'profile' = %(n)s", n=name):
        raise Conflict(f"entitlement {user} uses the profile {name}")
    if not tx.execute("DELETE FROM profiles WHERE name = %(name)s", name=name):
        raise NotFound(f"there is no profile {name}")
    profile_failures.forgive(tx, name)
    tx.record("profile.deleted", f"deleted profile {name}", author=caller.name)


def _record(tx: Transaction, caller: Caller, plan: Plan, entitlement: str | None = None) -> None:
    tx.record(
        f"{plan.kind}.applied",
        f"{plan.action}d {plan.kind} {plan.name}",
        author=caller.name,
        entitlement=entitlement,
        data={"changes": [change.model_dump() for change in plan.changes]},
    )
