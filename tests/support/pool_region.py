"""`BareRegion` with profiles and loans. Each step runs only when its wake or its timer is due.

Hosts apply profiles with the agent's own code, to private copies of /proc/sys.
"""

import asyncio
import itertools
from collections import defaultdict
from functools import cached_property

from opentwine.activities import entitlements, job_control
from opentwine.activities.starved_jobs import StarvedJobs
from opentwine.host.profiles.manager import ProfileManager
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.messages.host_steps import ProfileOutcome
from opentwine.schemas.messages.job_control import Answer, Results, RoundInput
from opentwine.schemas.pool import ProfileSpec
from opentwine.schemas.taskcontrol import Response
from opentwine.store.broker import health
from opentwine.store.db import Transaction, outbox
from opentwine.store.views import hosts as host_views
from opentwine.store.views import pools as pool_views
from opentwine.workflows.calls import NoReply
from support.bare_region import BareRegion
from support.procedures import Suspend

KNOB = "net.core.somaxconn"
_DUE = "SELECT kind, key FROM outbox WHERE due <= %(now)s AND kind NOT IN ('relay', 'host-report')"

# Each query finds the rows that break one rule.
_BREACHES = {
    "a host's sums are wrong, or it is over-committed": """SELECT h.name FROM hosts h
        LEFT JOIN placements p ON p.host = h.name GROUP BY h.name
        HAVING (h.cpu_used, h.memory_used, h.tenants) != (coalesce(sum(p.cpu), 0),
            coalesce(sum(p.memory), 0), count(*) FILTER (WHERE p.tenant))
            OR h.cpu_used > h.cpu OR h.memory_used > h.memory""",
    "a task is on a host that its pool does not use": """SELECT p.job, p.host FROM placements p
        JOIN hosts h ON h.name = p.host JOIN entitlements e ON e.name = p.entitlement WHERE p.tenant
        AND e.pool IS DISTINCT FROM coalesce(h.lent_to, CASE WHEN NOT offered THEN owner END)""",
    "a quota is miscounted or passed": """SELECT name FROM entitlements e WHERE
        hosts_used != (SELECT count(*) FROM hosts WHERE e.name IN (owner, lent_to))
        OR hosts_used != coalesce((SELECT hosts FROM host_time WHERE entitlement = e.name), 0)
        OR cpu_used != (SELECT coalesce(sum(cpu), 0) FROM placements
            WHERE entitlement = e.name AND charged)
        OR hosts_used > (spec -> 'quota' ->> 'hosts')::int
        OR cpu_used > (spec -> 'quota' ->> 'cpu')::float * 1000""",
    "a loan is not on record": """SELECT name FROM hosts h WHERE lent_to IS DISTINCT FROM
        (SELECT borrower FROM loans WHERE host = h.name AND ended_at IS NULL)""",
    "two pools run on one host": """SELECT a.host FROM attempts a
        JOIN revisions r ON (r.job, r.number) = (a.job, a.revision)
        JOIN entitlements e ON e.name = r.spec ->> 'entitlement' WHERE a.state != 'exited'
        AND r.spec ->> 'type' != 'system'
        GROUP BY a.host HAVING count(DISTINCT e.pool) > 1""",
}
_ANY_BREACH = " UNION ALL ".join(
    f"SELECT {number}, found::text FROM ({query}) found"
    for number, query in enumerate(_BREACHES.values())
)


def breaches(tx):
    """In one statement, so that it sees one moment."""
    rules = list(_BREACHES)
    return [(rules[number], row) for number, row in tx.tuples(_ANY_BREACH)]


def check_books(database):
    assert not database.run(breaches)


class _Crash(Exception):
    pass


class _Crashing:
    """A database whose process dies right after its nth commit."""

    def __init__(self, database, commits):
        self._database, self._left, self.stores = database, commits, database.stores

    def of_shard(self, shard):
        return self

    def run(self, *arguments):
        result = self._database.run(*arguments)
        check_books(self._database)
        self._left -= 1
        if not self._left:
            raise _Crash
        return result


class PoolRegion(BareRegion):
    def __init__(self, database, monkeypatch, folder):
        super().__init__(database, monkeypatch)
        self.settings = self.settings.model_copy(update={"keep_profile_for": 30.0})
        # A slow machine must not move the clock: a transaction takes a millisecond.
        ticks = itertools.count(self.now, 0.001)
        now = cached_property(lambda tx: next(ticks) + self._ahead)
        now.__set_name__(Transaction, "now")
        monkeypatch.setattr(Transaction, "now", now)
        self.folder, self.agents = folder, {}
        # Every request that a host has carried out, and the knob's value at each task's start.
        self.applied, self.starts = [], []
        self.deleted_volumes = []
        # These jobs' tasks ignore their stop signal, and all hosts report nothing else, until a
        # stop comes that leaves them no time.
        self.lingering = set()
        # Hosts that fail every profile, that keep a call waiting, and that poll no queue.
        self.faulty, self.slow, self.deaf = set(), set(), set()
        # Each activity dies after its first commit, then after its second, before it gets through.
        self.crashing = False
        self.controller = lambda request: [op.id for op in request.pending]
        self.requests = []
        self._starved = StarvedJobs(database, self.settings, self._fleet, "shard-1")
        self.lose_workflows()

    def lose_workflows(self):
        self._timers, self._results = {}, defaultdict(Results)
        self.procedures.terminate_all()

    def add_hosts(self, count, **facts):
        for _ in range(count):
            name = f"host-{len(self.hosts) + 1}"
            self.install_agent(name)
            self.add_host(name, **facts)

    def install_agent(self, name):
        folder = self.folder / f"{name}-{len(self.applied)}"
        self.agents[name] = ProfileManager(folder, mode="private", volumes=folder / "volumes")

    def lose(self, host):
        """Its heartbeats are another agent's from now on, and so are not heard."""
        self.sql("UPDATE hosts SET agent_id = 'old' WHERE name = %(h)s RETURNING name", h=host)
        self.run(health.set_state, [host], "lost", "a test says so")

    def bring_back(self, host):
        self.sql("UPDATE hosts SET agent_id = name WHERE name = %(h)s RETURNING name", h=host)

    def define(self, name, value=None, **fields):
        spec = ProfileSpec(name=name, **{"sysctls": {KNOB: str(value)}} | fields)
        return self.run(entitlements.apply_profile, SYSTEM, spec)

    def knob(self, host):
        """None while it has the machine's own value."""
        path = KNOB.replace(".", "/")
        copy = self.agents[host].root / "proc/sys" / path
        with open(f"/proc/sys/{path}") as own:
            changed = copy.exists() and copy.read_text().strip() != own.read().strip()
        return int(copy.read_text()) if changed else None

    def host(self, name):
        return self.run(host_views.host_status, SYSTEM, name)

    def entitlement(self, name):
        return self.run(pool_views.entitlement_status, SYSTEM, name)

    def where(self, condition):
        return [
            name for (name,) in self.sql(f"SELECT name FROM hosts WHERE {condition} ORDER BY 1")
        ]

    def settle(self):
        self.pass_time(3)

    def pass_time(self, seconds):
        self.until(lambda: False, seconds, required=False)

    def until(self, condition, seconds=60, *, required=True):
        """Returns how many seconds have been skipped, which is all that time moves for a test."""
        began = self._ahead
        for _ in range(2000):
            busy = self._step()
            if condition():
                return self._ahead - began
            left = began + seconds - self._ahead
            if not busy and left <= 0:
                waits = self.sql("SELECT name, waiting FROM jobs")
                assert not required, f"not within {seconds}s: {waits}"
                return seconds
            if not busy:
                due = [
                    *self._timers.values(),
                    *self.procedures.timers,
                    *(at for (at,) in self.sql("SELECT least(due, retry_at) FROM outbox")),
                ]
                self._ahead += min(max(min(due, default=1e18) - self.now, 0.5), left + 0.001)
        raise AssertionError("the region does not come to rest")

    def beat(self, exits=None):
        if not self.lingering:
            super().beat(exits)
            return
        self.sql(
            "UPDATE attempts a SET state = 'stopping' FROM tasks t WHERE NOT t.serving "
            "AND (t.job, t.index, t.generation) = (a.job, a.index, a.generation) "
            "AND a.job = ANY(%(jobs)s) RETURNING a.job",
            jobs=list(self.lingering),
        )

    def _step(self):
        self.beat()
        self.retry_starved()
        now = self.now
        due = set(self.sql(_DUE, now=now))
        due |= {wake for wake, at in self._timers.items() if at <= now}
        for kind, key in sorted(due):
            self._timers.pop((kind, key), None)
            if kind == "rollout":
                self.home_of(kind, key).run(outbox.drop, kind, key)
            elif kind != "job":
                self.run(outbox.release_claim, kind, key, outbox.REDELIVERY)
                self.procedures.signal(kind, key)
            elif (again := self._job(key)) is not None:
                self._timers[kind, key] = now + again
        if busy := self.procedures.advance() or bool(due):
            self.check_books()
        return busy

    def check_books(self):
        check_books(self.database)

    def retry_starved(self):
        self._starved.retry()

    def round_input(self, job, **fields):
        return RoundInput(job=job, **fields)

    def cache_for(self, given):
        return self._fleet

    def home_of(self, kind, key):
        """The database whose outbox has this entry."""
        return self.database

    def run_step(self, step, call):
        return self._activity(step.run, call)

    def _activity(self, work, *arguments):
        for commits in itertools.count(1) if self.crashing else ():
            try:
                return work(_Crashing(self.database, commits), self.settings, *arguments)
            except _Crash:
                continue
        return work(self.database, self.settings, *arguments)

    def _job(self, name):
        given = self.round_input(name, results=self._results.pop(name, Results()), resend=True)
        result = self._activity(job_control.round_for, given, self.cache_for(given))
        if result.allocate:
            self._activity(job_control.allocate_for, self.cache_for(given), self.round_input(name))
        for start in result.starts:
            self.starts += [(name, start.host, self.knob(start.host))] * len(start.attempts)
        if any(stop.kill_after == 0 for stop in result.stops):
            self.lingering.discard(name)
        results = self._results[name]
        for cleanup in result.cleanups:
            self.deleted_volumes += [cleanup.host for it in cleanup.leftovers if it.delete_volume]
            results.cleaned.append(cleanup)
        if result.offer:
            request = result.offer.request
            self.requests.append(request)
            response = Response(ack=self.controller(request), retry_after=10)
            results.answer = Answer(sequence=request.sequence, response=response)
        return 0 if result.allocate or results != Results() else result.again

    async def on_host(self, host, request):
        await Suspend(lambda: host not in self.slow)
        if host in self.deaf:
            raise NoReply("is not answering")
        running = self.sql(
            "SELECT job FROM attempts WHERE host = %(host)s AND state != 'exited'", host=host
        )
        assert not running, f"{host} is switched under {running}"
        self.applied.append((host, request.profile and request.profile.name, request.clear))
        if host in self.faulty and request.profile:
            return ProfileOutcome(state="failed", detail="it has no such knob")
        return asyncio.run(self.agents[host].apply(request))
