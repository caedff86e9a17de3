"""A broker on a real database: what it writes, and what it does when it cannot."""

import asyncio

import pytest

from opentwine.schemas.errors import Unavailable
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.schemas.settings import Settings
from opentwine.store.broker import host_state
from opentwine.store.db.notifications import Notifications
from opentwine.web.broker.broker import Broker
from support.bare_region import BareRegion
from support.waiting import eventually

SETTINGS = Settings(database_url="", heartbeat_interval="1s", suspect_after="6s")


def beat(**fields):
    return Heartbeat(**{"host": "a", "agent_id": "a", "boot_id": "1"} | fields)


@pytest.fixture
def region(database, monkeypatch):
    made = BareRegion(database, monkeypatch)
    made.add_host("a")
    return made


@pytest.fixture
async def broker(region):
    made = Broker(SETTINGS, region.database, Notifications(region.database, ()))
    writer = asyncio.create_task(made.check_ins.run())
    await made.renew()
    await made.take(beat(full=True))
    yield made
    writer.cancel()


async def is_refused(broker):
    try:
        await broker.take(beat())
    except Unavailable:
        return True
    return False


def seen_at(region):
    return region.run(host_state.load, ["a"])["a"].seen_at


async def test_a_heartbeat_counts_in_the_database_without_a_write_for_its_host(region, broker):
    row, before = region.sql("SELECT xmin::text, * FROM beats"), seen_at(region)
    assert not (await broker.take(beat())).send_full
    heard_by = region.now
    await broker.renew()
    assert before < seen_at(region) <= heard_by
    assert region.sql("SELECT xmin::text, * FROM beats") == row


@pytest.mark.parametrize("change", [{"boot_id": "2"}, {"agent_id": "b"}, {"profile_fault": "thp"}])
async def test_a_host_that_has_changed_must_check_in_again(broker, change):
    assert (await broker.take(beat(**change))).send_full


async def test_a_broker_whose_writes_hang_sends_agents_elsewhere_until_they_go_through(
    region, broker
):
    listened = region.sql("SELECT until FROM listening")
    with region.database.transaction() as blocker:
        blocker.execute("LOCK TABLE brokers")
        writing = asyncio.create_task(broker.renew())
        await eventually(lambda: is_refused(broker))
        assert region.sql("SELECT until FROM listening") == listened
    await writing
    await broker.renew()
    assert not await is_refused(broker)


async def test_a_departure_whose_write_failed_is_written_by_the_next(region, broker):
    broker.leases.end(broker.leases.get("a"))
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted"
    with region.database.transaction() as blocker:
        blocker.execute("LOCK TABLE beats")
        writing = asyncio.create_task(broker.renew())
        [(pid,)] = await eventually(lambda: region.sql(waiting))
        region.sql("SELECT pg_terminate_backend(%(pid)s)", pid=pid)
        with pytest.raises(Unavailable):
            await writing
    assert region.sql("SELECT broker FROM beats") == [(broker.address.id,)]
    await broker.renew()
    assert region.sql("SELECT broker FROM beats") == [(None,)]


async def test_a_broker_that_the_database_has_forgotten_has_its_hosts_check_in(region, broker):
    region.run(lambda tx: tx.execute("DELETE FROM brokers"))
    await broker.renew()
    assert (await broker.take(beat())).send_full
    await broker.take(beat(full=True))
    assert region.sql("SELECT broker FROM beats") == region.sql("SELECT id FROM brokers")
