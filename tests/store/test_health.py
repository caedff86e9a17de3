"""Judging hosts by their heartbeats, on a clock that the test moves."""

from opentwine.activities import heartbeats
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_api import BrokerAddress, Heartbeat
from opentwine.schemas.settings import Settings
from opentwine.store.broker import brokers, health, hosts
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


def test_no_host_of_a_dead_broker_is_lost_while_others_still_arrive(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    for name in "abcdefghij":
        region.add_host(name)

    def check_in(name, broker):
        beat = Heartbeat(host=name, agent_id=name, boot_id="1", full=True)
        region.run(heartbeats.record_reports, [beat], broker)

    region.hosts = list("efghij")
    region.run(brokers.register, BrokerAddress(id="dead", url="", datacenter=""))
    for name in "abcd":
        check_in(name, "dead")
    for name in "abc":
        assert lost_after(region, 8) == []
        region.run(brokers.register, BrokerAddress(id=name, url="", datacenter=""))
        check_in(name, name)
        region.hosts.append(name)
    assert lost_after(region, 16) == []
    assert lost_after(region, 8) == ["d"]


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
