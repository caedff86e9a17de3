"""The steps of `HostSwap`, in which two hosts trade owners and tasks. The key is `HOST+HOST`.

A swap is stored only as its two drain requests. The gate stops the tasks in place. One transaction
then releases both hosts and books each task on the other host, so that no quota is exceeded and no
other entitlement can take a host in between.
"""

from ..planning import swaps
from ..planning.accounts import DoesNotFit
from ..planning.rebalance import Swap
from ..schemas import names
from ..schemas.errors import Conflict
from ..schemas.settings import Settings
from ..store.broker import drain_requests, host_state
from ..store.broker.reservations import StoredReservations
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import job_changes, job_state, jobs
from .steps import Wait, condition, last_step, step

_POLL = 5.0


def begin(tx: Transaction, author: str, swap: Swap) -> bool:
    """Returns False if either host has changed since the plan was made."""
    pair = [swap.host, swap.other_host]
    host_state.lock(tx, pair)
    if not swaps.hosts_are_as_planned(swap, host_state.load(tx, pair)):
        return False
    key = "+".join(pair)
    request = swaps.request(_owner(key), swap, tx.now)
    drain_requests.put(tx, request.owner, dict.fromkeys(pair, request))
    _record(tx, key, "swap.began", f"are drained to trade places: {swap.reason}", author)
    tx.signal(names.HOST_SWAP, key)
    return True


def _owner(key: str) -> str:
    """The owner of the swap's drain requests."""
    return f"{names.HOST_SWAP}/{key}"


def _is_open(tx: Transaction, key: str) -> bool:
    return bool(drain_requests.of_owner(tx, _owner(key), key.split("+")))


@condition
@step
def both_hosts_are_drained(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    """Raises `Conflict` if the swap cannot go on."""
    pair, owner = key.split("+"), _owner(key)
    if _is_open(tx, key) and not swaps.are_drained(
        owner, host_state.load(tx, pair), job_state.read_on(tx, pair), tx.now
    ):
        return Wait("waits for their tasks to stop", _POLL)
    return None


@step
def exchange_tasks(tx: Transaction, settings: Settings, key: str) -> None:
    pair, owner = key.split("+"), _owner(key)
    if len(homes.stores_on(tx, pair)) > 1:
        raise Conflict("one of their jobs has been moved to another database")
    # The jobs are locked first, so that no round of the gate can start a task again from here on.
    states = [state for job in jobs.on_hosts(tx, pair) if (state := job_state.load(tx, job))]
    reservations = StoredReservations(tx)
    reservations.lock_entitlements({name for state in states for name in state.pools})
    reservations.lock_hosts(pair)
    if not _is_open(tx, key):
        return
    if not swaps.are_drained(owner, host_state.load(tx, pair), job_state.read_on(tx, pair), tx.now):
        raise Conflict("a task has started on one of them")
    moves = {state.job.name: swaps.destinations(state, pair) for state in states}
    for state in states:
        job_changes.save(tx, swaps.leave(state, moves[state.job.name]))
    drain_requests.end(tx, owner, pair)
    for name in filter(moves.__getitem__, moves):
        (state,), reservations = job_state.read(tx, [name]), StoredReservations(tx)
        reservations.lock_hosts(pair, ports=True)
        try:
            job_changes.save(tx, swaps.arrive(state, moves[name], reservations), reservations)
        except DoesNotFit as refusal:
            raise Conflict(str(refusal)) from None
    host_state.signal_jobs(tx, pair)
    _record(tx, key, "swap.done", "have traded places")


@step
def call_swap_off(tx: Transaction, settings: Settings, key: str, why: str) -> None:
    """The tasks then start again where they were."""
    if _is_open(tx, key):
        drain_requests.end(tx, _owner(key), key.split("+"))
        _record(tx, key, "swap.called_off", f"stay as they are: {why}")


@last_step
def finish_swap(tx: Transaction, settings: Settings, key: str) -> bool:
    """Returns True if the same hosts have begun another swap."""
    return _is_open(tx, key)


def _record(tx: Transaction, key: str, kind: str, what: str, author: str = "opentwine") -> None:
    pair = key.split("+")
    for host in pair:
        tx.record(kind, f"{' and '.join(pair)} {what}", author=author, host=host)
