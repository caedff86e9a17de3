"""The steps of `Maintenance`. The key is the maintenance's name."""

from ..planning import drains
from ..planning.maintenance import wave
from ..planning.maintenance.model import BEGUN, MaintenanceState
from ..schemas.maintenance import MaintenanceSpec
from ..schemas.settings import Settings
from ..store.broker import drain_requests, host_state, maintenances
from ..store.db import Transaction
from ..store.shard import job_state
from .steps import Wait, backoff, condition, last_step, step

# Each host gets a child workflow, and Temporal limits how many can be started at once.
_HOSTS_AT_ONCE = 200
# Temporal's timers and PostgreSQL's clock may drift apart over weeks.
LONGEST_WAIT = 3600.0
_POLL_WHILE_QUEUED = 30.0


def _load(tx: Transaction, settings: Settings, name: str, *phases: str) -> MaintenanceState | None:
    """Returns None once the maintenance is over."""
    drain_requests.lock(tx)
    work = maintenances.find(tx, name)
    return maintenances.load(tx, settings, work, phases) if work and work.ended_at is None else None


def prechecks(tx: Transaction, state: MaintenanceState) -> dict[str, wave.Precheck]:
    jobs = drains.by_host(job_state.read_on(tx, state.hosts, volumes_only=True))
    for host in state.in_phase("failed"):
        jobs = {**jobs, host.host: job_state.read_slots(tx, host.awaited_slots)}
    hosts = host_state.load(tx, state.hosts)
    advice = job_state.advice_on(tx, state.hosts)
    return {
        name: wave.precheck_of(state, hosts[name], jobs.get(name, ()), advice.get(name, ()))
        for name in state.hosts
    }


@step
def give_notice(tx: Transaction, settings: Settings, name: str) -> None:
    """Tells the controllers of the jobs on its hosts, and records which hosts cannot be drained."""
    state = _load(tx, settings, name, "waiting")
    if state and state.maintenance.domain is None:
        after = wave.note_prechecks(wave.give_notice(state), prechecks(tx, state))
        maintenances.save(tx, state, after, by=name)


@condition
@step
def start_time_reached(tx: Transaction, settings: Settings, name: str) -> Wait | None:
    """Also waits for earlier maintenances that share a host with this one."""
    before = _load(tx, settings, name)
    if before is None or before.maintenance.began_at or before.maintenance.state == "cancelling":
        return None
    after = wave.begin(before, maintenances.sharing_hosts_with(tx, name))
    work = after.maintenance
    if work.began_at and work.spec["selector"]:
        # Hosts that match may have been added since it was applied.
        found = maintenances.matching_hosts(tx, MaintenanceSpec.model_validate(work.spec))
        before = maintenances.load(tx, settings, before.maintenance, hosts=found)
        after = wave.add_hosts(wave.begin(before, []), found)
    maintenances.save(tx, before, after, by=name)
    if work.began_at:
        return None
    until_start = min(work.starts_at - tx.now, LONGEST_WAIT)
    return Wait(work.reason, until_start if until_start > 0 else _POLL_WHILE_QUEUED)


def _next_hosts(
    tx: Transaction, settings: Settings, name: str
) -> tuple[MaintenanceState, MaintenanceState, list[str]] | None:
    """Returns the stored state, the state with new reasons, and the hosts that may begin now."""
    state = _load(tx, settings, name, *BEGUN)
    if (
        state is None
        or wave.is_complete(state)
        or not (state.maintenance.began_at or state.count(*BEGUN))
    ):
        return None
    if not wave.has_room(state):
        return state, state, []
    state = maintenances.load(tx, settings, state.maintenance, ("waiting", *BEGUN))
    found = prechecks(tx, state)
    chosen = [host.host for host in wave.next_hosts(state, found)]
    return state, wave.note_prechecks(state, found), chosen


def _wait(tx: Transaction, before: MaintenanceState, after: MaintenanceState) -> Wait:
    after = wave.summarize(after, may_admit=False)
    work = after.maintenance
    maintenances.save(tx, before, after, by=work.name)
    finished = after.count("done", "retired") + after.count("away") * work.drain
    progress = f"{finished} of {len(after.hosts) + after.others.total()} hosts done; {work.reason}"
    # Hosts that have begun send signals. A waiting host does not, so poll if one could be admitted.
    polls = wave.has_room(after) and after.count("waiting")
    return Wait(progress, backoff(tx.now - work.progress_at, quickest=1) if polls else LONGEST_WAIT)


@step
def next_fault_domain(tx: Transaction, settings: Settings, name: str) -> Wait | str | None:
    """Returns None once every host is finished. Hosts without a fault domain have the name ''."""
    if (found := _next_hosts(tx, settings, name)) is None:
        return None
    before, after, chosen = found
    return after.hosts[chosen[0]].domain if chosen else _wait(tx, before, after)


@step
def admit_hosts(tx: Transaction, settings: Settings, name: str, domain: str) -> Wait | list[str]:
    """Begins to drain the next hosts of the domain. Returns none once the domain is finished."""
    if (found := _next_hosts(tx, settings, name)) is None:
        return []
    before, after, chosen = found
    if not chosen:
        return _wait(tx, before, after)
    if after.hosts[chosen[0]].domain != domain:
        return []
    chosen = chosen[:_HOSTS_AT_ONCE]
    jobs = drains.by_host(job_state.read_on(tx, chosen))
    after = wave.admit(after, {host: jobs.get(host, []) for host in chosen})
    maintenances.save(tx, before, wave.summarize(after, may_admit=True), by=name)
    return chosen


@last_step
def finish_maintenance(tx: Transaction, settings: Settings, name: str) -> bool:
    """Returns True if the maintenance has been applied again meanwhile, and so has more to do."""
    if (before := _load(tx, settings, name)) is None:
        return False
    after = wave.finish(before)
    maintenances.save(tx, before, after, by=name)
    return after.maintenance.ended_at is None
