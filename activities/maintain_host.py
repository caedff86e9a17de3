"""The steps of `MaintainHost`. The key is `MAINTENANCE/HOST`."""

from collections.abc import Callable
from functools import partial

from ..planning import drains
from ..planning.maintenance import hosts as rules
from ..planning.maintenance.model import BEGUN, FLAGGED, MaintenanceState
from ..planning.records import Host
from ..schemas.errors import Refusal
from ..schemas.messages.host_steps import ActionOutcome, RunAction
from ..schemas.settings import Settings
from ..store.broker import brokers, drain_requests, host_state, maintenances
from ..store.db import Transaction
from ..store.shard import job_state
from . import retirement
from .maintenance import LONGEST_WAIT
from .steps import Wait, backoff, condition, last_step, step

_SLOWEST_POLL = 5.0


class HostFlagged(Refusal):
    """The host has failed or is missing, so it cannot take this step."""

    code = "host_flagged"


def _load(tx: Transaction, settings: Settings, key: str) -> tuple[MaintenanceState, Host] | None:
    """Returns None unless the maintenance is working on the host."""
    name, _, host = key.partition("/")
    drain_requests.lock(tx)
    work = maintenances.find(tx, name)
    state = work and maintenances.load(tx, settings, work, hosts=[host])
    if not state or not state.in_phase(*BEGUN):
        return None
    # With the host locked, no task can be placed between the check for tasks and the hand-over.
    host_state.lock(tx, [host])
    return state, host_state.load(tx, [host])[host]


def _advance(
    tx: Transaction,
    settings: Settings,
    key: str,
    phases: tuple[str, ...],
    decide: Callable[[MaintenanceState, Host], MaintenanceState],
) -> Wait | None:
    """Applies `decide` if the host is in one of these phases, and waits until it leaves them."""
    if (found := _load(tx, settings, key)) is None:
        return None
    before, host = found
    if (phase := before.hosts[host.name].state) not in phases:
        if phase in FLAGGED:
            raise HostFlagged(before.hosts[host.name].reason)
        return None
    after = decide(before, host)
    maintenances.save(tx, before, after, by=key)
    work, progress = after.maintenance, after.hosts[host.name]
    work_has_just_ended = progress.state == "restarting" and phase != "restarting"
    if work.impact == "host_loss" and work_has_just_ended:
        retirement.retire(tx, [host.name], f"maintenance {work.name} emptied it", work.author)
    if progress.state not in phases:
        return None
    waits_for_signal = phase in FLAGGED or (phase == "away" and work.time_away is None)
    slowest = 30.0 if progress.blocked or work.drain else _SLOWEST_POLL
    poll = LONGEST_WAIT if waits_for_signal else backoff(tx.now - progress.since, slowest=slowest)
    return Wait(f"{host.name}: {progress.reason}", poll)


@condition
@step
def drained_and_handed_over(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    """Waits for the jobs' `JobControl`s to clear the host, and then hands it over."""

    def decide(state: MaintenanceState, host: Host) -> MaintenanceState:
        there = job_state.read_on(tx, [host.name])
        if drains.needs_whole_jobs(host.name, state.request_for(host.name), there):
            there = job_state.read(tx, {each.job.name for each in there})
        return rules.hand_over(state, host, there)

    return _advance(tx, settings, key, ("draining",), decide)


@condition
@step
def work_is_over_or_action_due(
    tx: Transaction, settings: Settings, key: str
) -> Wait | RunAction | None:
    """Returns the action to start or to ask about, or None once the work on the host is over."""
    wait = _advance(tx, settings, key, ("away",), rules.end_work)
    found = _load(tx, settings, key) if wait else None
    if found and (action := rules.action_to_run(*found)):
        brokers.wake(tx, [found[1].name], settings.route())
        return action
    return wait


@step
def record_action(
    tx: Transaction, settings: Settings, key: str, action: RunAction, outcome: ActionOutcome
) -> None:
    decide = partial(rules.record_action, action=action, outcome=outcome)
    _advance(tx, settings, key, ("away",), decide)


@condition
@step
def host_is_back_and_uncordoned(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    return _advance(tx, settings, key, ("returning",), rules.reopen)


@condition
@step
def its_tasks_are_healthy(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    def decide(state: MaintenanceState, host: Host) -> MaintenanceState:
        found = job_state.read_slots(tx, state.hosts[host.name].awaited_slots)
        return rules.confirm_tasks(state, host, {each.job.name: each for each in found})

    return _advance(tx, settings, key, ("restarting",), decide)


@condition
@step
def flag_is_cleared(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    """A missing host must reconnect. A failed one needs `tw maintenance resume` or `done`."""
    return _advance(tx, settings, key, FLAGGED, rules.take_back)


@last_step
def finish_host(tx: Transaction, settings: Settings, key: str) -> bool:
    """Returns True if the host still has steps to take."""
    return _load(tx, settings, key) is not None
