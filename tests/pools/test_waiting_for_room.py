"""A job that waits for room runs no rounds until there is some."""

import pytest

from opentwine.activities import job_control
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.store.broker.fleet_cache import FleetCache

WHOLE_HOST = {"cpu": 10}


@pytest.fixture
def rounds(monkeypatch):
    """The job of each round that has run."""
    jobs, real = [], job_control.round_for

    def counted(database, settings, given, *rest):
        jobs.append(given.job)
        return real(database, settings, given, *rest)

    monkeypatch.setattr(job_control, "round_for", counted)
    return jobs


def wait_for_room(region, rounds, **fields):
    region.submit("late", resources=WHOLE_HOST, **fields)
    region.until(lambda: "cannot be placed" in region.status("late").waiting)
    region.pass_time(0.5)
    rounds.clear()


def test_neither_time_nor_too_little_room_causes_a_round(region, rounds):
    region.add_hosts(1)
    region.apply("first")
    wait_for_room(region, rounds)
    for count in (3, 1, 2):
        region.apply("first", count=count)
        assert len(region.places("first")) == count
    region.pass_time(240)
    assert "late" not in rounds


@pytest.mark.parametrize("room", ["a new host", "a stopped job"])
def test_the_job_starts_as_soon_as_there_is_room(region, rounds, room):
    region.add_hosts(1)
    region.apply("first")
    wait_for_room(region, rounds)
    region.pass_time(130)
    if room == "a new host":
        region.add_hosts(1)
    else:
        region.submit("first", count=0)
    region.until(lambda: region.places("late"), seconds=3)


def test_a_new_reason_for_waiting_is_shown(region, rounds):
    wait_for_room(region, rounds, placement={"require": {"disk": "ssd"}})
    assert "ssd" not in region.status("late").waiting
    region.add_hosts(1)
    region.until(lambda: "ssd" in region.status("late").waiting, seconds=3)


def test_a_slow_scheduler_does_not_ask_the_allocator_again_after_a_refusal(region):
    region.submit("late")
    given = RoundInput(job="late")
    assert job_control.round_for(region.database, region.settings, given).allocate
    job_control.allocate_for(region.database, region.settings, FleetCache(), given)
    region.wait(5)
    given.allocated = True
    result = job_control.round_for(region.database, region.settings, given)
    assert not result.allocate and result.again >= 300
