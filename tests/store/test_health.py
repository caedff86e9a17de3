"""Judging hosts by their heartbeats, on a clock that the test moves."""

from opentwine.schemas.settings import Settings
from opentwine.store.broker import health
from support.bare_region import BareRegion

SETTINGS = Settings(database_url="", suspect_after="10s", lost_after="20s")


def lost_after(region, seconds):
    for _ in range(seconds // 2):
        region.wait(2)
        region.run(health.note_listening, SETTINGS)
        region.run(health.find_suspects, SETTINGS)
        region.run(health.declare_lost, SETTINGS)
    return [name for (name,) in region.sql("SELECT name FROM hosts WHERE state = 'lost'")]


def test_stragglers_get_their_full_time_when_the_brake_comes_off(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    for name in "abcd":
        region.add_host(name)
    region.hosts = ["a"]
    assert lost_after(region, 30) == []
    assert len(region.events("brake.on")) == 1
    region.hosts = ["a", "b", "c"]
    assert lost_after(region, 4) == []
    assert lost_after(region, 22) == ["d"]


def test_hosts_that_were_lost_long_ago_do_not_dilute_the_brake(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    for name in "abcdefghij":
        region.add_host(name)
    region.hosts = list("abcdef")
    assert sorted(lost_after(region, 30)) == list("ghij")
    lost_after(region, 30)
    region.hosts = list("abc")
    assert sorted(lost_after(region, 30)) == list("ghij")
    [why] = region.events("brake.on")
    assert why.startswith("3 of 6 hosts fell silent")
