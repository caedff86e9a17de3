"""Judging hosts by their heartbeats, on a clock that the test moves."""

from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.settings import Settings
from opentwine.store.broker import health, hosts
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


def test_a_large_fleet_loses_a_twentieth_of_its_hosts_in_a_minute(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    region.run(hosts.import_hosts, [HostFacts(name=f"h{n}") for n in range(6000)], "test")

    def silence_400(tx):
        tx.execute("UPDATE hosts SET state = 'healthy'")
        # The others' last heartbeats are dated far ahead, so that they need send no more.
        tx.execute(
            "INSERT INTO beats (host, seen_at) SELECT name, "
            "%(now)s + 1000 * (row_number() OVER () > 400)::int FROM hosts",
            now=tx.now,
        )

    region.run(silence_400)
    assert len(lost_after(region, 40)) == 300
    assert len(lost_after(region, 50)) == 400
