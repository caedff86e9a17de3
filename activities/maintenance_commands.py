"""Runs operators' commands on maintenances and drains."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal

from ..planning.diff import name_some
from ..planning.maintenance import commands, wave
from ..planning.maintenance.model import BEGUN, Maintenance, MaintenanceState
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict
from ..schemas.maintenance import MaintenanceSpec
from ..schemas.settings import Settings
from ..schemas.views.maintenance import DrainHosts, Extend, MaintenancePlan
from ..store.broker import drain_requests, host_state, maintenances, profiles
from ..store.db import Transaction
from ..store.shard import jobs

_OPEN = ("waiting", *BEGUN)


def _commit(
    tx: Transaction,
    caller: Caller,
    before: MaintenanceState,
    after: MaintenanceState,
    kind: str,
    verb: str,
    hosts: Collection[str] = (),
    **data: Any,
) -> None:
    """A command that names hosts has an event for each, so that it shows among that host's."""
    for host in sorted(hosts) or [""]:
        message = f"{verb.format(host=host)} maintenance {after.maintenance.name}"
        after.note(kind, message, caller.name, host or None, **data)
    maintenances.save(tx, before, wave.finish(wave.summarize(after, may_admit=True)))


def _change(
    tx: Transaction,
    caller: Caller,
    settings: Settings,
    name: str,
    command: Callable[[MaintenanceState], MaintenanceState],
    kind: str,
    verb: str = "",
    hosts: Collection[str] = (),
    **data: Any,
) -> None:
    caller.require_fleet_operator("change a maintenance")
    drain_requests.lock(tx)
    work = maintenances.require(tx, name)
    if work.ended_at is not None:
        raise Conflict(f"maintenance {name} is {work.state} already")
    before = maintenances.load(tx, settings, work, _OPEN, hosts)
    _commit(tx, caller, before, command(before), kind, verb or kind, hosts, **data)


def check(tx: Transaction, caller: Caller, spec: MaintenanceSpec) -> MaintenancePlan:
    """Returns what applying the document would change. Raises whatever applying it would raise."""
    caller.require_fleet_operator("schedule a maintenance")
    present = maintenances.find(tx, spec.name)
    plan = commands.plan(present, spec)
    if plan.action != "none" and not _has_begun(present):
        maintenances.require_hosts(tx, spec)
        commands.create(spec, caller.name, tx.now)
    return plan


def _has_begun(work: Maintenance | None) -> bool:
    return work is not None and work.began_at is not None and work.ended_at is None


def apply(
    tx: Transaction, caller: Caller, spec: MaintenanceSpec, settings: Settings
) -> Literal["create", "update", "none"]:
    drain_requests.lock(tx)
    plan, present = check(tx, caller, spec), maintenances.find(tx, spec.name)
    if plan.action == "none":
        return "none"
    if present and _has_begun(present):
        before = maintenances.load(tx, settings, present, _OPEN)
        after = commands.adjust(before, spec)
    else:
        work = commands.create(spec, caller.name, tx.now)
        work.state = "paused" if present and present.state == "paused" else work.state
        before, after = _create(tx, settings, spec, work)
    changes = [change.model_dump() for change in plan.changes if change.path != "hosts"]
    _commit(tx, caller, before, after, "applied", f"{plan.action}d", changes=changes)
    return plan.action


def _create(
    tx: Transaction, settings: Settings, spec: MaintenanceSpec, work: Maintenance
) -> tuple[MaintenanceState, MaintenanceState]:
    domains = maintenances.require_hosts(tx, spec)
    maintenances.add(tx, work)
    before = maintenances.load(tx, settings, work)
    after = wave.add_hosts(before, dict.fromkeys(domains, "") if work.drain else domains)
    # Begin it here if possible, so that the reply shows it as running.
    return before, wave.begin(after, maintenances.sharing_hosts_with(tx, work.name, domains))


def cancel(tx: Transaction, caller: Caller, name: str, settings: Settings) -> None:
    _change(tx, caller, settings, name, commands.cancel, "cancelling", "cancelled")


def pause(tx: Transaction, caller: Caller, name: str, settings: Settings) -> None:
    _change(tx, caller, settings, name, commands.pause, "paused")


def resume(tx: Transaction, caller: Caller, name: str, settings: Settings) -> None:
    _change(tx, caller, settings, name, commands.resume, "resumed")


def extend(tx: Transaction, caller: Caller, name: str, request: Extend, settings: Settings) -> None:
    command = partial(commands.extend, request=request)
    _change(tx, caller, settings, name, command, "extended", **request.document())


def hand_back(
    tx: Transaction, caller: Caller, name: str, hosts: Collection[str], settings: Settings
) -> None:
    verb = "handed back {host} in" if hosts else "handed back the hosts in"
    command = partial(commands.hand_back, names=hosts)
    _change(tx, caller, settings, name, command, "handed_back", verb, hosts)


def delete(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_fleet_operator("delete a maintenance")
    drain_requests.lock(tx)
    if maintenances.require(tx, name).ended_at is None:
        raise Conflict(f"maintenance {name} is not over: run `tw maintenance cancel {name}` first")
    maintenances.delete(tx, name)
    tx.record("maintenance.deleted", f"deleted maintenance {name}", author=caller.name)


def drain(tx: Transaction, caller: Caller, request: DrainHosts, settings: Settings) -> str:
    """A drain is a maintenance that takes all its hosts at once. Returns its name.

    Repeating the request for the same hosts returns the existing drain.
    """
    caller.require_fleet_operator("drain a host")
    drain_requests.lock(tx)
    hosts = sorted(set(request.hosts))
    for work in maintenances.open_drains(tx, hosts):
        before = maintenances.load(tx, settings, work, ("waiting", "draining", "away"))
        wanted = sorted(name for name, host in before.hosts.items() if not host.worked)
        is_same = (work.impact, wanted) == (request.impact, hosts)
        if is_same and work.state in ("scheduled", "running"):
            after = commands.set_deadline(before, request.deadline)
            break
    else:
        name = maintenances.next_drain_name(tx)
        fields = {"name": name, "hosts": hosts, "max_parallel": len(hosts)}
        if request.deadline is not None:
            commands.deadline_at(request.deadline, tx.now, tx.now)  # Raises for a bad deadline.
        spec = MaintenanceSpec.model_validate(request.document() | fields)
        work = commands.create(spec, caller.name, tx.now, drain=True)
        before, after = _create(tx, settings, spec, work)
    _commit(tx, caller, before, after, "drain", "asked to drain {host} as", hosts)
    return after.maintenance.name


def undrain(tx: Transaction, caller: Caller, hosts: Collection[str], settings: Settings) -> None:
    """Ends every drain of these hosts, and their quarantine. Other drain requests stay."""
    caller.require_fleet_operator("undrain a host")
    drain_requests.lock(tx)
    if unknown := set(hosts) - host_state.load(tx, hosts).keys():
        raise BadInput(f"there is no host {name_some(unknown)}")
    failed, pools = profiles.reset_failures(tx, hosts=hosts)
    jobs.signal_waiting(tx, pools)
    for name in failed:
        tx.record("profile.retried", f"took {name} back into use", author=caller.name, host=name)
    for work in maintenances.open_drains(tx, hosts):
        before = maintenances.load(tx, settings, work, _OPEN)
        own = sorted(before.hosts.keys() & set(hosts))
        after, verb = commands.undrain(before, set(hosts)), "undrained {host} in"
        _commit(tx, caller, before, after, "undrain", verb, hosts=own)
