"""The allocator's copy of the fleet misses no commit."""

from opentwine.store.broker.fleet_cache import FleetCache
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
