"""A round that only wants hosts finds them, and uses them, in its own transaction."""

import pytest

from opentwine.activities import job_control
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.store.broker import host_state
from opentwine.store.broker.fleet_cache import FleetCache
from support.bare_region import BareRegion


@pytest.fixture
def region(database, monkeypatch):
    made = BareRegion(database, monkeypatch)
    made.entitle("default")
    made.add_host("a")
    made.add_host("b")
    return made


def run_round(region, job):
    given = RoundInput(job=job)
    return job_control.round_for(region.database, region.settings, given, FleetCache())


def booked(region):
    return region.sql("SELECT cpu_used FROM hosts ORDER BY name")


def test_a_new_job_is_placed_and_started_by_its_first_round(region):
    region.submit("web", count=2, resources={"cpu": 6})
    result = run_round(region, "web")
    assert not result.allocate and {start.host for start in result.starts} == {"a", "b"}
    assert booked(region) == [(6000,), (6000,)]
    assert region.sql("SELECT hosts_used, cpu_used FROM entitlements") == [(2, 12_000)]


def test_the_tasks_that_fit_start_and_the_rest_wait_for_room(region):
    region.submit("web", count=3, resources={"cpu": 6})
    result = run_round(region, "web")
    assert not result.allocate and len(result.starts) == 2
    assert region.sql("SELECT key FROM outbox WHERE refused_at IS NOT NULL") == [("web",)]


def test_a_gang_that_loses_a_host_books_nothing_and_is_left_to_the_allocator(region):
    region.submit("train", count=2, gang=True, type="batch", resources={"cpu": 6})
    with region.database.transaction() as other:
        host_state.lock(other, ["b"])
        result = run_round(region, "train")
    assert result.allocate and not result.starts
    assert booked(region) == [(0,), (0,)]
    region.settle()
    assert region.places("train") == ["a", "b"]
