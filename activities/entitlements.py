"""Entitlements and profiles: planning, applying and deleting them. Admins only."""

from typing import Any, Literal

from ..planning.accounts import EntitlementAccount
from ..planning.diff import changed_fields, name_some
from ..planning.profiles import batch_size
from ..schemas import names
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict, NotFound
from ..schemas.plan import DocumentWarning, Plan
from ..schemas.pool import EntitlementSpec, ProfileSpec
from ..schemas.tables.fleet import Entitlement, Profile
from ..store.broker import loans, profiles
from ..store.broker.reservations import StoredReservations
from ..store.db import Transaction
from ..store.directory import entitlements, global_rollouts, homes, shards
from ..store.shard import discovery, jobs, owners, secrets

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
        plan.notes += _consequences(tx, present, spec)
        becomes_private = spec.private and not present.spec.get("private")
        if becomes_private and (users := owners.outside_users(tx, spec.name)):
            message = (
                f"these jobs of other entitlements use its jobs, and lose them: {_listed(users)}"
            )
            plan.warnings.append(DocumentWarning.about(spec, ("private",), message))
    return plan


def _consequences(tx: Transaction, present: Entitlement, spec: EntitlementSpec) -> list[str]:
    before = EntitlementSpec.model_validate(present.spec)
    notes = _switch_notes(tx, spec.name) if before.profile != spec.profile else []
    if before.require != spec.require:
        notes.append("`require` applies to tasks that are placed from now on; none is moved")
    unused = loans.unused_hosts(tx, spec.name)
    if before.lend and not spec.lend and unused:
        notes.append(f"its idle and lent hosts go back to the free pool: {_listed(unused)}")
    elif given_up := unused[: _account(present, spec).hosts_beyond_quota]:
        notes.append(f"hosts beyond its quota go back to the free pool: {_listed(given_up)}")
    return notes


def _switch_notes(tx: Transaction, pool: str) -> list[str]:
    hosts, notes = profiles.hosts_of(tx, pool), []
    if hosts:
        pace = batch_size(pool, len(hosts))
        notes.append(f"switches entitlement {pool}'s hosts, {pace} at a time: {_listed(hosts)}")
    if moved := jobs.on_hosts(tx, hosts, running_tenants=True):
        notes.append(f"moves or restarts the tasks of these jobs, as they allow: {_listed(moved)}")
    return notes


def _listed(items: list[str]) -> str:
    return name_some(items, _MOST_NAMED)


def _check_change(tx: Transaction, present: Entitlement, spec: EntitlementSpec) -> None:
    before = EntitlementSpec.model_validate(present.spec)
    changes_hosts = (before.share, before.opportunistic) != (spec.share, spec.opportunistic)
    if changes_hosts and (user := entitlements.dependant(tx, present.name, present.cpu_used)):
        raise Conflict(
            f"entitlement {spec.name} cannot change `share` or `opportunistic` while {user}. "
            "Make a new entitlement and move the jobs to it"
        )
    if used := _account(present, spec).use_beyond_quota(len(loans.unused_hosts(tx, spec.name))):
        raise Conflict(
            f"entitlement {spec.name} uses {used}, more than its new quota. Shrink its jobs first"
        )


def _account(row: Entitlement, spec: EntitlementSpec) -> EntitlementAccount:
    """Its present use, under the new spec."""
    return EntitlementAccount(spec, row.pool, row.hosts_used, row.cpu_used, row.memory_used)


def _release_unused_hosts(tx: Transaction, name: str, most: int | None = None) -> None:
    """Gives them to the free pool. A host that is lent stays lent, now by the free pool."""
    reservations = StoredReservations(tx)
    reservations.lock_hosts(loans.unused_hosts(tx, name)[:most])
    for host in reservations.hosts.values():
        reservations.owners.disown(host.ownership)
    reservations.commit()


def apply_entitlement(tx: Transaction, caller: Caller, spec: EntitlementSpec) -> Plan:
    if spec.profile:
        # Keeps the profile from being deleted meanwhile.
        tx.lock(f"profile {spec.profile}", shared=True)
    present = tx.get(Entitlement, spec.name, lock=True)
    plan = plan_entitlement(tx, caller, spec)
    if plan.action == "none":
        return plan
    entitlement = present or Entitlement(name=spec.name, pool="")
    before = EntitlementSpec.model_validate(present.spec) if present else spec
    entitlement.spec, entitlement.pool = spec.document(), spec.share or spec.name
    shards.assign(tx, entitlement)
    tx.upsert(Entitlement, [entitlement])
    shards.begin_store_moves(tx)
    _record(tx, caller, plan, entitlement=spec.name)
    if present:
        _release_unused_hosts(tx, spec.name, _account(present, spec).hosts_beyond_quota)
    if before.profile != spec.profile:
        tx.signal(names.PROFILE_ROLLOUT, spec.name)
        _reset_if_unused(tx, before.profile)
    if before.private != spec.private:
        discovery.announce_privacy(tx, spec.name)
    if before.lend != spec.lend:
        tx.signal(names.OFFER_HOSTS, spec.name)
        loans.signal_handoffs_of(tx, spec.name)
    jobs.signal_waiting(tx, [spec.name])
    return plan


def _reset_if_unused(tx: Transaction, profile: str | None) -> None:
    if profile and not profiles.users_of(tx, profile):
        _reset_failures(tx, profile)


def delete_entitlement(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete an entitlement")
    entitlement = tx.get(Entitlement, name, lock=True)
    if entitlement is None:
        raise NotFound(f"there is no entitlement {name}")
    if entitlement.moving_to is not None:
        raise Conflict(f"entitlement {name} cannot be deleted while it is being moved")
    if name == "default":
        raise Conflict("the entitlement default cannot be deleted; give it a quota of 0 instead")
    if user := entitlements.dependant(tx, name, entitlement.cpu_used):
        raise Conflict(f"entitlement {name} cannot be deleted while {user}")
    if job := global_rollouts.under_way_in(tx, name):
        raise Conflict(f"entitlement {name} cannot be deleted during the global rollout of {job}")
    _release_unused_hosts(tx, name)
    if (emptied := tx.get(Entitlement, name)) and emptied.hosts_used:
        raise Conflict(f"entitlement {name} cannot be deleted while it has hosts")
    secrets.remove(homes.of_entitlement(tx, name), name)
    entitlements.delete(tx, name)
    _reset_if_unused(tx, entitlement.spec.get("profile"))
    tx.record("entitlement.deleted", f"deleted entitlement {name}", author=caller.name)


def plan_profile(tx: Transaction, caller: Caller, spec: ProfileSpec) -> Plan:
    caller.require_admin("define a profile")
    present = tx.get(Profile, spec.name)
    plan = _plan(spec, present.spec if present else None)
    if plan.action == "update":
        for pool in profiles.users_of(tx, spec.name):
            plan.notes += _switch_notes(tx, pool)
        if plan.notes and any(change.path.startswith("kernel_args") for change in plan.changes):
            plan.notes.append("each of those hosts reboots, for its kernel arguments")
    return plan


def apply_profile(tx: Transaction, caller: Caller, spec: ProfileSpec) -> Plan:
    profile = tx.get(Profile, spec.name, lock=True) or profiles.new(tx, spec.name)
    # Lock its entitlements, so that a host which is joining one cannot miss the new version.
    profiles.users_of(tx, spec.name, lock=True)
    plan = plan_profile(tx, caller, spec)
    if plan.action != "none":
        profile.spec, profile.version = spec.document(), profile.version + 1
        tx.upsert(Profile, [profile])
        _reset_failures(tx, spec.name)
        _record(tx, caller, plan)
    return plan


def _reset_failures(tx: Transaction, profile: str) -> list[str]:
    failed, pools = profiles.reset_failures(tx, profile=profile)
    jobs.signal_waiting(tx, pools)
    return failed


def retry_profile(tx: Transaction, caller: Caller, name: str) -> list[str]:
    """Ends the profile's quarantines and its halt. Returns the hosts on which it had failed."""
    caller.require_fleet_operator("retry a profile")
    if tx.get(Profile, name) is None:
        raise NotFound(f"there is no profile {name}")
    failed = _reset_failures(tx, name)
    tx.record("profile.retried", f"had profile {name} tried again", author=caller.name)
    return sorted(failed)


def delete_profile(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete a profile")
    tx.lock(f"profile {name}")
    if (profile := tx.get(Profile, name, lock=True)) is None:
        raise NotFound(f"there is no profile {name}")
    if users := profiles.users_of(tx, name):
        raise Conflict(f"entitlement {users[0]} uses the profile {name}")
    tx.delete(Profile, [profile])
    _reset_failures(tx, name)
    tx.record("profile.deleted", f"deleted profile {name}", author=caller.name)


def _record(tx: Transaction, caller: Caller, plan: Plan, entitlement: str | None = None) -> None:
    tx.record(
        f"{plan.kind}.applied",
        f"{plan.action}d {plan.kind} {plan.name}",
        author=caller.name,
        entitlement=entitlement,
        data={"changes": [change.model_dump() for change in plan.changes]},
    )
