"""Hosts change hands between three databases while messages are lost, repeated and late."""

from contextlib import suppress
from random import Random

import pytest

from opentwine.activities import exchange
from opentwine.planning.accounts import DoesNotFit
from opentwine.planning.records import Placement, Revision
from opentwine.schemas.job import JobSpec
from opentwine.schemas.tables import jobs as tables
from opentwine.store.broker import host_state
from opentwine.store.broker.reservations import StoredReservations
from opentwine.store.db import columns
from opentwine.store.shard import host_shares
from opentwine.store.shard.claims import ClaimingReservations
from support.split_region import SplitRegion, three_databases

TEAMS = {"default": "", "shop": "shard-2", "cafe": "shard-2", "bank": "shard-3"}


class Crash(Exception):
    pass


@pytest.fixture
def region(new_database, monkeypatch, tmp_path):
    with three_databases(new_database) as database:
        region = SplitRegion(database, monkeypatch, tmp_path)
        region.add_hosts(2)
        for team, store in TEAMS.items():
            region.entitle(team, store or "shard-1")
        yield region


def place(tx, team, index, host, *, crash):
    spec = JobSpec(name=team, entitlement=team, command=["run"], resources={"cpu": 4})
    reservations = ClaimingReservations(tx)
    reservations.lock_entitlements([team])
    reservations.lock_hosts([host])
    placed = reservations.reserve(Revision(1, spec, 1), Placement(index, host, team), is_new=True)
    tx.write(tables.Placement, [(None, placed)], job=team)
    reservations.commit()
    if crash:
        # The region's part commits, and the shard's is lost.
        tx.region.flush()
        tx.region.connection.commit()
        raise Crash
    host_state.report(tx, [host])


def remove_all(tx, team):
    query = f"SELECT {columns(Placement)} FROM placements WHERE job = %(job)s"
    changes = [(each, None) for each in tx.select(Placement, query, job=team)]
    reservations = StoredReservations(tx)
    reservations.give_back(changes)
    tx.write(tables.Placement, changes, job=team)
    reservations.commit()
    host_state.report(tx, [each.host for each, _ in changes])


def play(region, seed, steps):
    """Returns how many placements were committed."""
    random, stores, messages, placed = Random(seed), region.database.stores, [], 0

    def report(store, reports):
        copies = region.run(exchange.take_reports, store, reports)
        messages.append(lambda: copy(store, reports, copies))

    def copy(store, reports, copies):
        stores[store].run(exchange.keep_copies, reports, copies)
        messages.append(lambda: region.run(host_shares.acknowledge, store, copies))

    for index in range(steps):
        team, store = random.choice(list(TEAMS.items()))
        action = random.choices(["place", "remove", "measure", "deliver"], [3, 2, 3, 5])[0]
        if action == "place":
            host, crash = random.choice(region.hosts), bool(store) and random.random() < 0.25
            with suppress(Crash, DoesNotFit):
                stores[store].run(place, team, index, host, crash=crash)
                placed += 1
        elif action == "remove":
            stores[store].run(remove_all, team)
        elif action == "measure" and store:
            region.skip(2)
            if reports := exchange.prepare_reports(stores[store]):
                messages.append(lambda store=store, reports=reports: report(store, reports))
        elif messages:
            # Most messages are recent. Each may be delivered again later, or never.
            message = random.choice(messages[-3:] if random.random() < 0.7 else messages)
            message()
        owners = dict(region.sql("SELECT name, owner FROM hosts"))
        tenants = region.sql("SELECT host, entitlement FROM placements")
        assert [(host, owners[host]) for host, _ in tenants] == tenants, f"step {index}"
    return placed


def test_no_host_has_two_owners_and_none_is_leaked(region):
    assert play(region, seed=1, steps=250) >= 10
    region.skip(2)
    region.check_books()
    for team, store in TEAMS.items():
        region.database.stores[store].run(remove_all, team)
    region.skip(2)
    region.check_books()
    assert region.where("owner IS NULL AND cpu_used = 0") == region.hosts


def test_a_report_that_a_claim_has_overtaken_does_not_free_the_host(region):
    own = region.database.stores["shard-2"]
    own.run(place, "shop", 0, "host-1", crash=False)
    own.run(remove_all, "shop")
    late = exchange.prepare_reports(own)
    assert late["host-1"].share.tenants == 0
    own.run(place, "shop", 1, "host-1", crash=False)
    assert region.run(exchange.take_reports, "shard-2", late) == {}
    assert region.where("owner = 'shop'") == ["host-1"]
