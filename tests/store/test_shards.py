"""Choosing shards and moving between them, on a bare PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from opentwine.activities import entitlements, job_commands, job_control
from opentwine.formats.documents import parse_job
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict, NotFound
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.pool import EntitlementSpec
from opentwine.schemas.settings import Settings
from opentwine.store.directory import shards
from opentwine.store.views.shards import latest_move, list_shards
from support.waiting import wait_until


@pytest.fixture
def run(database):
    for name in ("a", "b", "c", "dead"):
        database.run(shards.check_in, name, shards.Process(name, "machine"))
    # The others stay alive however slow this machine is.
    shift = "SET seen_at = seen_at + CASE {} WHEN 'dead' THEN -60 ELSE 600 END"
    database.run(lambda tx: tx.execute(f"UPDATE shards {shift.format('name')}"))
    database.run(lambda tx: tx.execute(f"UPDATE schedulers {shift.format('shard')}"))
    return database.run


def entitle(run, name, **fields):
    run(entitlements.apply_entitlement, SYSTEM, EntitlementSpec(name=name, **fields))


def homes(run):
    return dict(run(lambda tx: tx.tuples("SELECT name, shard FROM entitlements")))


def test_entitlements_applied_together_spread_over_the_live_shards(run):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: entitle(run, f"team-{n}"), range(8)))
    listed = run(list_shards, SYSTEM).items
    assert [(each.name, each.alive, each.processes, each.entitlements) for each in listed] == [
        ("a", True, 1, 3),
        ("b", True, 1, 3),
        ("c", True, 1, 3),
        ("dead", False, 0, 0),
    ]


def test_a_quota_counts_before_it_is_used(run):
    entitle(run, "big", quota={"hosts": 100})
    for number in range(4):
        entitle(run, f"small-{number}", quota={"hosts": 5})
    assert [name for name, shard in homes(run).items() if shard == "b"] == ["big"]


def test_those_that_share_start_on_their_pools_shard_and_move_with_it(run):
    entitle(run, "shop")
    entitle(run, "till", share="shop")
    assert homes(run) == {"default": "a", "shop": "b", "till": "b"}
    run(shards.move, SYSTEM, "shop", "c")
    assert homes(run) == {"default": "a", "shop": "c", "till": "c"}
    assert run(latest_move, SYSTEM, "shop").sharers == ["till"]
    with pytest.raises(Conflict, match="tw entitlement move shop --shard a"):
        run(shards.move, SYSTEM, "till", "a")


def test_a_move_needs_an_entitlement_and_a_live_shard(run):
    for target in ("dead", "typo"):
        with pytest.raises(Conflict, match="choose from a, b, c"):
            run(shards.move, SYSTEM, "default", target)
    with pytest.raises(NotFound):
        run(shards.move, SYSTEM, "nobody", "b")
    run(shards.move, SYSTEM, "default", "a")
    assert run(latest_move, SYSTEM, "default").ended_at


def test_a_move_waits_for_open_rounds_and_later_ones_on_the_old_shard_commit_nothing(database, run):
    spec = parse_job({"kind": "job", "name": "web", "command": ["true"]})
    run(job_commands.apply, job_commands.Origin(SYSTEM), spec)
    on_old_shard = RoundInput(job="web", shard="a", shard_epoch=0)
    waiting = "SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with ThreadPoolExecutor(1) as pool:
        with database.transaction() as tx:
            assert shards.lease(tx, "default") == ("a", 0)
            moving = pool.submit(run, shards.move, SYSTEM, "default", "b")
            wait_until(lambda: tx.value(waiting), timeout=20)
            assert homes(run)["default"] == "a"
        moving.result()
    run(shards.move, SYSTEM, "default", "a")
    result = job_control.round_for(database, Settings(database_url=""), on_old_shard)
    assert (result.moved_to.name, result.moved_to.epoch) == ("a", 2)
    assert run(lambda tx: tx.value("SELECT count(*) FROM tasks")) == 0
