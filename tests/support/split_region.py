"""`PoolRegion` with three databases: the region's, which shard-1 uses too, and two shards' own."""

import itertools
import re
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

from opentwine.activities import exchange
from opentwine.activities.starved_jobs import StarvedJobs
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Unavailable
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.tables import jobs as tables
from opentwine.store.broker.fleet_cache import FleetCache
from opentwine.store.db import Database, outbox
from opentwine.store.directory import shards
from opentwine.store.shard import region_copies, transfer
from support.pool_region import PoolRegion, breaches

SHARDS = ("shard-1", "shard-2", "shard-3")
_OF_JOBS = re.compile(rf"\b(FROM|UPDATE) ({'|'.join([*transfer.tables(), 'outbox'])})\b")
_ATTEMPTS = """SELECT job, index, a.generation, a.state, t.serving, t.generation
    FROM attempts a LEFT JOIN tasks t USING (job, index) ORDER BY 1, 2, 3"""


@contextmanager
def three_databases(new_database):
    with ExitStack() as stack:
        region, *others = [stack.enter_context(new_database()) for _ in SHARDS]
        own = dict(zip(SHARDS[1:], others, strict=True))
        yield stack.enter_context(closing(Database(region, shards=own)))


class SplitRegion(PoolRegion):
    def __init__(self, database, monkeypatch, folder):
        super().__init__(database, monkeypatch, folder)
        self.dead, self._last_news = set(), None
        self._next_shard = itertools.cycle(SHARDS[1:])
        self._caches = {shard: FleetCache(shard) for shard in SHARDS}
        self._starved_in = {
            shard: StarvedJobs(database, self.settings, self._caches[shard], shard)
            for shard in SHARDS
        }
        self.run(shards.check_in, "shard-1")

    @property
    def stores(self):
        return [each for name, each in self.database.stores.items() if name not in self.dead]

    def entitle(self, name, shard=None, **fields):
        """By default, new entitlements go in turn to the two shards with their own database."""
        with mock.patch.object(shards, "least_loaded", lambda tx: shard or next(self._next_shard)):
            super().entitle(name, **fields)
        self.exchange()

    def move(self, name, shard):
        self.run(shards.check_in, shard)
        self.run(shards.move, SYSTEM, name, shard)

    def sql(self, query, **parameters):
        """A query about jobs is put to every database."""
        stores = self.stores if _OF_JOBS.search(query) else [self.database]
        return [
            row for each in stores for row in each.run(lambda tx: tx.tuples(query, **parameters))
        ]

    @contextmanager
    def down(self, shard):
        refusal = Unavailable(f"the database of {shard} is unavailable")
        with mock.patch.object(self.database.stores[shard], "connect", side_effect=refusal):
            self.dead.add(shard)
            yield
            self.dead.remove(shard)

    def exchange(self):
        """What the schedulers' loops do, until nothing is left."""
        for _ in range(20):
            busy = [exchange.relay_signals(each) for each in self.stores]
            busy += [exchange.exchange_hosts(each) for each in self.stores[1:]]
            if not any(busy):
                break
        else:
            raise AssertionError("the databases do not come to rest")
        for each in self.stores[1:]:
            each.run(_copy_the_rest)

    def skip(self, seconds):
        self._ahead += seconds

    def forget_signals(self, kind):
        self.sql("DELETE FROM outbox WHERE kind = %(kind)s RETURNING key", kind=kind)

    def retry_starved(self):
        for shard in SHARDS:
            if shard not in self.dead:
                self._starved_in[shard].retry()

    def round_input(self, job, **fields):
        ((team,), *_) = self.sql("SELECT entitlement FROM jobs WHERE name = %(job)s", job=job) or [
            ("default",)
        ]
        query = "SELECT shard, shard_epoch FROM entitlements WHERE name = %(team)s"
        ((shard, epoch),) = self.sql(query, team=team)
        return RoundInput(job=job, shard=shard, shard_epoch=epoch, **fields)

    def cache_for(self, given):
        return self._caches[given.shard]

    def home_of(self, kind, key):
        has_it = "SELECT true FROM outbox WHERE (kind, key) = (%(kind)s, %(key)s)"
        found = [s for s in self.stores if s.run(lambda tx: tx.value(has_it, kind=kind, key=key))]
        return next(iter(found), self.database)

    def run_job(self, name):
        """One round and one allocation, with no exchange before or after."""
        self._job(name)

    def _job(self, name):
        # During a move, a database that no longer has the job may still have its entry.
        for each in self.stores:
            each.run(outbox.release_claim, "job", name, outbox.REDELIVERY)
        return None if self.round_input(name).shard in self.dead else super()._job(name)

    def beat(self, exits=None):
        """Each full heartbeat is copied to the shards, so they are sent only if there is news."""
        news = (
            self.sql(_ATTEMPTS),
            self.sql("SELECT name, agent_id, state FROM hosts"),
            set(self.sick),
        )
        if exits or news != self._last_news:
            self._last_news = news
            super().beat(exits)
        self.exchange()

    def beat_in_full(self):
        self._last_news = None
        self.beat()

    def check_books(self):
        """The rules for one database must hold for the three together, once they are in step."""
        self.exchange()
        if not self.dead and not self.sql("SELECT FROM entitlements WHERE moving_to IS NOT NULL"):
            assert self.run(_breaches_of_all) == []


def _copy_the_rest(tx):
    region_copies.copy_entitlements(tx)
    region_copies.report_quota_use(tx)
    region_copies.forward_events(tx)


def _breaches_of_all(tx):
    with tx.dry_run():
        for shard in SHARDS[1:]:
            for table in (tables.Placement, tables.Attempt, tables.Revision):
                query = f"SELECT to_jsonb(t) FROM {table.__tablename__} t"
                tx.insert(table, tx.at(shard).values(query))
        return breaches(tx)
