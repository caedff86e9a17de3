"""A server that cannot write heartbeats must not go on answering them."""

import asyncio

import pytest

from opentwine.schemas.errors import Unavailable
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.schemas.settings import Settings
from opentwine.store.db.notifications import Notifications
from opentwine.web.context import Services
from opentwine.web.heartbeats import HeartbeatBatcher
from support.bare_region import BareRegion
from support.waiting import eventually

SETTINGS = Settings(database_url="", heartbeat_interval="1s", suspect_after="3s")


def beat(**fields):
    return Heartbeat(host="a", agent_id="a", boot_id="1", **fields)


@pytest.fixture
def region(database, monkeypatch):
    made = BareRegion(database, monkeypatch)
    made.add_host("a")
    return made


@pytest.fixture
async def batcher(region):
    database = region.database
    made = HeartbeatBatcher(Services(SETTINGS, database, None, Notifications(database, ())))
    writer = asyncio.create_task(made.write_reports())
    await made.take(beat(full=True))
    yield made
    writer.cancel()


async def is_refused(batcher):
    try:
        await batcher.take(beat())
    except Unavailable:
        return True
    return False


async def test_a_server_whose_writes_hang_sends_agents_elsewhere_until_they_go_through(
    region, batcher
):
    with region.database.transaction() as blocker:
        blocker.execute("LOCK TABLE beats")
        writing = asyncio.create_task(batcher.write_quiet_beats())
        await eventually(lambda: is_refused(batcher))
        listened = region.sql("SELECT until FROM listening")
        await batcher.check_on_hosts()
        assert region.sql("SELECT until FROM listening") == listened
    await writing
    await batcher.write_quiet_beats()
    await batcher.write_quiet_beats()
    assert not await is_refused(batcher)


async def test_heartbeats_whose_write_failed_are_written_by_the_next(region, batcher):
    region.run(lambda tx: tx.execute("UPDATE beats SET seen_at = 0"))
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted"
    with region.database.transaction() as blocker:
        blocker.execute("LOCK TABLE beats")
        writing = asyncio.create_task(batcher.write_quiet_beats())
        [(pid,)] = await eventually(lambda: region.sql(waiting))
        region.sql("SELECT pg_terminate_backend(%(pid)s)", pid=pid)
        with pytest.raises(Unavailable):
            await writing
    await batcher.write_quiet_beats()
    assert region.sql("SELECT seen_at > 0 FROM beats") == [(True,)]
