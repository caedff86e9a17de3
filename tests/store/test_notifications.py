"""Which events are sent where, and when a problem is recorded, on a bare PostgreSQL."""

import asyncio
import contextlib

import pytest
from pydantic import SecretStr

from opentwine.activities import entitlements, job_commands
from opentwine.activities.notifications import Notifier, note_problems
from opentwine.planning import jobs
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import BadInput, Conflict, Forbidden
from opentwine.schemas.notification import NotificationSpec
from opentwine.store.directory import deliveries, subscriptions
from support.bare_region import BareRegion
from support.receiver import Receiver
from support.waiting import DEFAULT_TIMEOUT

KEY = SecretStr("key")
SHOP = Caller("1", "shop's operator", "operator", "shop")


@pytest.fixture
def region(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    region.settings = region.settings.model_copy(update={"secret_key": KEY})
    region.entitle("shop")
    return region


def define(region, name, url="json://127.0.0.1:9"):
    region.run(subscriptions.set_destination, SYSTEM, KEY, name, url, "JSON")


def subscribe(region, name, to, caller=SYSTEM, **fields):
    spec = NotificationSpec(name=name, to=to, **{"events": ["rollout.failed"]} | fields)
    return region.run(subscriptions.apply, caller, spec).action


def happen(region, message, kind="rollout.failed", **details):
    region.run(lambda tx: tx.record(kind, message, **details))


def send_all(region, error=""):
    region.run(deliveries.queue_new_events)
    sent = []
    while claimed := region.run(deliveries.claim, []):
        for each in claimed:
            region.run(deliveries.record_try, each, error)
            sent.append((each.destination, each.message))
    return sorted(sent)


def test_a_team_is_sent_its_own_later_events_and_the_fleets_each_once(region):
    define(region, "team"), define(region, "ops")
    happen(region, "earlier", entitlement="shop")
    both = ["rollout.failed", "maintenance.blocked"]
    subscribe(region, "one", "team", SHOP, entitlement="shop", events=both)
    subscribe(region, "two", "team", SHOP, entitlement="shop")
    subscribe(region, "all", "ops")
    happen(region, "own", entitlement="shop")
    happen(region, "other", entitlement="default")
    happen(region, "fleet", "maintenance.blocked")
    happen(region, "unlisted", "job.held", entitlement="shop")
    assert send_all(region) == [
        ("ops", "other"),
        ("ops", "own"),
        ("team", "fleet"),
        ("team", "own"),
    ]
    for _ in range(3):
        assert send_all(region) == []
        region.wait(100)
    assert region.sql(
        "SELECT DISTINCT read_up_to = (SELECT max(id) FROM events) FROM subscriptions"
    ) == [(True,)]


def test_an_event_that_is_committed_after_a_later_one_is_sent(region):
    define(region, "ops")
    subscribe(region, "all", "ops")
    region.wait(100)

    def slow(tx):
        tx.record("rollout.failed", "slow")
        tx.flush()
        happen(region, "quick")
        assert send_all(region) == [("ops", "quick")]

    region.run(slow)
    assert send_all(region) == [("ops", "slow")]


def test_a_message_is_retried_after_a_pause_and_given_up_after_a_day(region):
    define(region, "ops")
    subscribe(region, "all", "ops")
    happen(region, "news")
    region.run(deliveries.queue_new_events)
    assert len(region.run(deliveries.claim, [])) == 1  # Its server dies.
    assert send_all(region) == []
    for pause in (600, deliveries.GIVE_UP_AFTER):
        region.wait(pause)
        assert send_all(region, "refused") == [("ops", "news")]
    region.wait(600)
    assert send_all(region) == []
    assert len(region.events("notification.dropped")) == 1


def test_a_destination_that_hangs_delays_no_other(region):
    async def notify(until):
        notifier = Notifier(region.database, region.settings)
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            while not until():
                await notifier.step()
                await asyncio.sleep(0.05)

    with contextlib.closing(Receiver()) as hung, contextlib.closing(Receiver()) as quick:
        hung.is_open.clear()
        for name, receiver in {"hung": hung, "quick": quick}.items():
            define(region, name, f"{receiver.url}?rto=3600")
            subscribe(region, name, name)
        for number in range(3):
            happen(region, f"<b>{number}</b>", job="web")
        asyncio.run(notify(lambda: len(quick.messages) == 3))
        title = "OpenTwine local: job web: rollout failed"
        assert quick.messages == [(title, f"<b>{number}</b>") for number in range(3)]
        assert hung.messages == []


def test_a_team_manages_only_its_own_notifications(region):
    with pytest.raises(BadInput, match="tw notification destination chat URL"):
        subscribe(region, "own", "chat", SHOP, entitlement="shop")
    define(region, "chat")
    actions = [subscribe(region, "own", "chat", SHOP, entitlement="shop") for _ in range(2)]
    assert actions == ["create", "none"]
    subscribe(region, "all", "chat")
    for name, scope in [("new", None), ("new", "default"), ("all", "shop")]:
        with pytest.raises(Forbidden):
            subscribe(region, name, "chat", SHOP, entitlement=scope)
    assert [each.name for each in region.run(subscriptions.list_notifications, SHOP)] == ["own"]
    with pytest.raises(Conflict, match="still uses"):
        region.run(subscriptions.delete_destination, SYSTEM, "chat")
    region.run(entitlements.delete_entitlement, SYSTEM, "shop")
    assert [each.name for each in region.run(subscriptions.list_notifications, SYSTEM)] == ["all"]


def test_a_long_hold_is_recorded_once_and_again_only_after_it_has_ended(region):
    def holds_after(seconds):
        region.wait(seconds)
        region.run(note_problems, region.settings)
        return len(region.events("job.held"))

    region.apply("homeless")
    assert [holds_after(seconds) for seconds in (800, 200, 5000)] == [0, 1, 1]
    for command in (jobs.stop, jobs.start):
        region.run(job_commands.run, SYSTEM, "homeless", command)
        region.settle()
        assert holds_after(0) == 1
    assert holds_after(1000) == 2
