"""Keeps a shard's own database in step with the region's. `planning/shares.py` has the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..planning.shares import Share
from ..schemas import names
from ..store.broker import host_state
from ..store.db import Database, Transaction, outbox
from ..store.db.transaction import REGION
from ..store.directory import audiences, homes, recovery
from ..store.shard import host_shares, region_copies, restore, strays
from ..store.shard.host_shares import HostCopy

_HOSTS_AT_ONCE = 1000
_SIGNALS_AT_ONCE = 1000
_MISSED_REPORTS = "missed-reports"


@dataclass(frozen=True)
class Report:
    epoch: int
    share: Share
    # The outbox's stamp, if it is the store that has changed something on the host.
    stamp: int | None = None


def exchange_hosts(database: Database) -> bool:
    """Reports and copies the hosts that either side has changed. Returns whether there were any."""
    region, store = database.stores[REGION], database.store
    if not (reports := prepare_reports(database)):
        return False
    copies = region.run(take_reports, store, reports)
    database.run(keep_copies, reports, copies)
    region.run(host_shares.acknowledge, store, copies)
    # A report is refused if its host has changed meanwhile. That host must still be copied.
    if overtaken := reports.keys() - copies.keys():
        database.run(host_shares.save_copies, region.run(_read_copies, store, overtaken))
    return True


def prepare_reports(database: Database) -> dict[str, Report]:
    stamps = database.run(outbox.claim_kind, names.HOST_REPORT, _HOSTS_AT_ONCE)
    epochs = database.stores[REGION].run(_epochs, database.store, stamps)
    if unknown := {host: stamp for host, stamp in stamps.items() if host not in epochs}:
        database.run(outbox.finish_kind, names.HOST_REPORT, unknown)
    measured = database.run(_measure, epochs) if epochs else {}
    return {host: Report(epochs[host], measured[host], stamps.get(host)) for host in epochs}


def _epochs(region: Transaction, store: str, changed: Collection[str]) -> dict[str, int]:
    if changed:
        host_shares.subscribe(region, store, changed)
    hosts = {*changed, *host_shares.due(region, store, _HOSTS_AT_ONCE)}
    return host_shares.epochs(region, store, hosts) if hosts else {}


def _measure(tx: Transaction, hosts: Collection[str]) -> dict[str, Share]:
    homes.wait_for_claims(tx)
    return host_shares.measure(tx, hosts)


def take_reports(
    region: Transaction, store: str, reports: Mapping[str, Report]
) -> dict[str, HostCopy]:
    """Returns a copy of each host whose report was current. The others are reported again."""
    accounts = host_shares.lock_accounts(region, reports)
    epochs, before = host_shares.epochs(region, store, reports), host_shares.stored(region, reports)
    current = {host: each for host, each in reports.items() if each.epoch == epochs.get(host)}
    changed = {
        host: each.share
        for host, each in current.items()
        if each.stamp is not None or each.share != before[host][store]
    }
    if changed:
        host_shares.put(region, store, changed)
        host_shares.recount(accounts)
        if host_state.signal_drain_owners(region, changed):
            host_state.signal_system_jobs(region)
    return host_shares.read_copies(region, store, current)


def _read_copies(region: Transaction, store: str, hosts: Collection[str]) -> dict[str, HostCopy]:
    return host_shares.read_copies(region, store, host_state.lock(region, hosts))


def keep_copies(
    tx: Transaction, reports: Mapping[str, Report], copies: Mapping[str, HostCopy]
) -> None:
    host_shares.save_copies(tx, copies)
    stamps = {host: stamp for host in copies if (stamp := reports[host].stamp) is not None}
    outbox.finish_kind(tx, names.HOST_REPORT, stamps)


def report_every_host(tx: Transaction) -> None:
    """For a scheduler's start, since either database may have been restored."""
    tx.signal(names.HOST_REPORT, host_shares.copied_hosts(tx))


def copy_the_rest(database: Database) -> None:
    database.run(restore.notice_restore)
    database.run(strays.forget_fenced)
    database.run(region_copies.copy_leases)
    database.run(region_copies.copy_entitlements)
    database.run(region_copies.report_quota_use)


def note_missed_reports(region: Transaction, store: str) -> None:
    """Once the store is up again, its hosts are asked for all that it has missed."""
    region.signal(names.RELAY, f"{store}/{_MISSED_REPORTS}/")


def relay_signals(database: Database) -> bool:
    """Delivers this store's signals for jobs in other stores. Returns whether there were any."""
    stamps = database.run(outbox.claim_kind, names.RELAY, _SIGNALS_AT_ONCE)
    wanted: dict[str, dict[str, list[str]]] = {}
    for key in stamps:
        store, audience, name = key.split("/", 2)
        wanted.setdefault(store, {}).setdefault(audience, []).append(name)

    def deliver(tx: Transaction) -> set[str]:
        for other in tx.each_store(wanted.keys() & tx.group.stores):
            for audience, subjects in wanted[other.store].items():
                if audience == _MISSED_REPORTS:
                    recovery.ask_for_full_heartbeats(tx, host_shares.copied_hosts(other))
                else:
                    audiences.signal_here(other, audience, subjects)
        return tx.group.missing

    if stamps:
        down = database.run(deliver)
        done = {key: stamp for key, stamp in stamps.items() if key.partition("/")[0] not in down}
        database.run(outbox.finish_kind, names.RELAY, done)
    return bool(stamps)
