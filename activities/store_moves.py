"""The steps of `ShardMigration` that take a pool's jobs and secrets to another database.

The key is the pool. Its tasks run on meanwhile, but no command or round changes its jobs.
"""

from dataclasses import dataclass

from ..schemas import names
from ..schemas.errors import Unavailable
from ..schemas.settings import Settings
from ..store.db import Transaction
from ..store.directory import audiences, homes, recovery, shards
from ..store.shard import host_shares, region_copies, transfer, volume_work
from .steps import step


@dataclass(frozen=True)
class _Move:
    entitlements: list[str]
    source: str
    target: str


def _moves(tx: Transaction, pool: str, *, switched: bool) -> list[_Move]:
    """The pool's entitlements that are before the switch, or else after it. Locks the move."""
    tx.lock(f"move of {pool}")
    found: dict[tuple[str, str], list[str]] = {}
    for name, store, source, target in shards.moving_in(tx, pool):
        if (store == target) == switched:
            found.setdefault((source, target), []).append(name)
    return [_Move(entitlements, *stores) for stores, entitlements in found.items()]


@step
def freeze_jobs(tx: Transaction, settings: Settings, pool: str) -> bool:
    """Tells both databases of the move. Returns False if the pool stays in its database."""
    for move in _moves(tx, pool, switched=False):
        region_copies.copy_entitlements(tx.at(move.source))
        region_copies.copy_entitlements(tx.at(move.target))
    return bool(shards.moving_in(tx, pool))


@step
def copy_to_new_database(tx: Transaction, settings: Settings, pool: str) -> None:
    for move in _moves(tx, pool, switched=False):
        source, target = tx.at(move.source), tx.at(move.target)
        shards.wait_until_frozen(source, move.entitlements)
        shards.wait_until_frozen(target, move.entitlements)
        transfer.copy(source, target, move.entitlements)


@step
def switch_directory(tx: Transaction, settings: Settings, pool: str) -> None:
    """The new database claims the hosts before the old one gives them up, so none is freed."""
    for move in _moves(tx, pool, switched=False):
        source, target = tx.at(move.source), tx.at(move.target)
        if not transfer.is_copied(source, target, move.entitlements):
            raise Unavailable("the new database does not have a whole copy yet")
        jobs = transfer.jobs_of(target, move.entitlements)
        _recount(target, transfer.hosts_of(target, jobs))
        homes.assign(tx, jobs, move.target)
        shards.switch_store(tx, move.entitlements)


@step
def delete_from_old_database(tx: Transaction, settings: Settings, pool: str) -> None:
    for move in _moves(tx, pool, switched=True):
        source = tx.at(move.source)
        jobs = transfer.jobs_of(source, move.entitlements)
        hosts = transfer.hosts_of(source, jobs)
        transfer.delete(source, jobs, move.entitlements)
        _recount(source, hosts)


@step
def refresh_new_database(tx: Transaction, settings: Settings, pool: str) -> None:
    """Copies the hosts without the old database's share, and follows the rollouts again."""
    for move in _moves(tx, pool, switched=True):
        target = tx.at(move.target)
        jobs = transfer.jobs_of(target, move.entitlements)
        hosts = transfer.hosts_of(target, jobs)
        _recount(target, hosts)
        target.signal(names.ROLLOUT, transfer.open_rollouts(target, jobs))
        volume_work.signal_all(target, jobs)
        # What these hosts reported during the copy went to the old database.
        recovery.ask_for_full_heartbeats(tx, hosts)


@step
def unfreeze_jobs(tx: Transaction, settings: Settings, pool: str) -> None:
    for move in _moves(tx, pool, switched=True):
        shards.end_store_move(tx, move.entitlements)
        audiences.signal(tx, audiences.JOBS_IN, move.entitlements)


def _recount(tx: Transaction, hosts: list[str]) -> None:
    """Reports and copies at once. The region's locks on the hosts keep new claims out."""
    region = tx.region
    accounts = host_shares.lock_accounts(region, hosts)
    if tx is not region:
        host_shares.subscribe(region, tx.store, accounts.hosts)
        homes.wait_for_claims(tx)
        host_shares.put(region, tx.store, host_shares.measure(tx, accounts.hosts))
    host_shares.recount(accounts)
    if tx is not region:
        host_shares.save_copies(tx, host_shares.read_copies(region, tx.store, accounts.hosts))
        tx.signal(names.HOST_REPORT, accounts.hosts)
