"""The allocator's copy of the fleet misses no commit, and holds only what its shard needs."""

from opentwine.schemas.access import SYSTEM
from opentwine.schemas.inventory import HostFacts
from opentwine.store.broker import hosts
from opentwine.store.broker.fleet_cache import FleetCache
from opentwine.store.directory import shards
from support.bare_region import BareRegion


def test_it_sees_what_its_last_user_wrote_afterwards(database, monkeypatch):
    BareRegion(database, monkeypatch).add_host("a")
    cache = FleetCache()
    with database.transaction() as tx:
        tx.value("SELECT pg_current_xact_id()")
        # A later transaction that ends first puts this one into the snapshot's past.
        database.run(lambda other: other.value("SELECT pg_current_xact_id()"))
        with cache.current(tx) as fleet:
            assert fleet.host("a").cpu_used == 0
        tx.execute("UPDATE hosts SET cpu_used = 500")
    with database.transaction() as tx, cache.current(tx) as fleet:
        assert fleet.host("a").cpu_used == 500


def names_in(database, cache):
    with database.transaction() as tx, cache.current(tx) as fleet:
        return set(fleet.rows)


def test_it_holds_the_hosts_of_its_own_shards_pools_wherever_those_move(database, monkeypatch):
    region, cache = BareRegion(database, monkeypatch), FleetCache("one")
    region.run(shards.check_in, "one")
    region.add_host("a")
    region.apply("web")
    region.add_host("b")
    assert names_in(database, cache) == {"a", "b"}
    for shard, expected in [("two", {"b"}), ("one", {"a", "b"})]:
        region.run(shards.check_in, shard)
        region.run(shards.move, SYSTEM, "default", shard)
        assert names_in(database, cache) == expected


def test_it_samples_a_large_free_pool_but_still_finds_the_one_host_that_fits(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    region._fleet = cache = FleetCache(sample_size=20)
    assert names_in(database, cache) == set()
    usual = {"kind": "inventory", "cpu_milli": 4000, "memory": 2**34, "disk": 2**40}
    fleet = [HostFacts(name=f"host-{n}", labels={"n": str(n)}, **usual) for n in range(1000)]
    region.run(hosts.import_hosts, fleet, "test")
    assert 0 < len(names_in(database, cache)) < 100
    rare = min({host.name for host in fleet} - names_in(database, cache))
    region.apply("web", placement={"require": {"n": rare.removeprefix("host-")}})
    assert [task.host for task in region.status("web").tasks] == [rare]
