"""The real store and gate on a bare PostgreSQL, with heartbeats written by the test.

It needs no Temporal and no processes, and its clock can be put forward.
"""

from collections import defaultdict
from functools import cached_property

from opentwine.activities import entitlements, heartbeats, job_commands, job_control
from opentwine.activities.placer import DryRunPlacer
from opentwine.formats.documents import parse_job
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_api import PROTOCOL, Enrolment, Heartbeat
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.messages.live import ReadHosts, SumJobs
from opentwine.schemas.pool import EntitlementSpec
from opentwine.schemas.settings import Settings
from opentwine.store.broker import hosts
from opentwine.store.broker.fleet_cache import FleetCache
from opentwine.store.db import Transaction
from opentwine.store.views.jobs import job_status
from opentwine.web.broker.leases import Lease, Leases
from support.procedures import Procedures

GIB = 2**30


class BareRegion:
    def __init__(self, database, monkeypatch):
        self.database, self.run = database, database.run
        self.settings = Settings(database_url="", suspect_after="1h", autoscale_warm_up="30s")
        self.hosts = []
        # What each task of a job uses, by the job or by (job, index), in thousandths of a core.
        self.cpu = {}
        self.sick = set()
        self.leases = Leases()
        self._ahead, self._serial, self._fleet = 0.0, 0, FleetCache()
        self.procedures = Procedures(lambda: self.now, self.run_step, self.on_host)
        real = Transaction.now.func
        now = cached_property(lambda tx: real(tx) + self._ahead)
        now.__set_name__(Transaction, "now")
        monkeypatch.setattr(Transaction, "now", now)
        # It would still hold the hosts of an earlier test's database.
        monkeypatch.setattr(DryRunPlacer, "caches", defaultdict(FleetCache))

    @property
    def now(self):
        return self.run(lambda tx: tx.now)

    def run_step(self, step, call):
        return step.run(self.database, self.settings, call)

    async def on_host(self, host, request):
        raise AssertionError(f"{host} is asked for {request}")

    def wait(self, seconds):
        self._ahead += seconds
        self.beat()

    def sql(self, query, **parameters):
        return self.run(lambda tx: tx.tuples(query, **parameters))

    def add_host(self, name, *, drivers=("process",), features=(), **facts):
        """For a known host, this is its agent starting again with these facts."""
        usual = {"cpu_milli": 10_000, "memory": 64 * GIB, "disk": 500 * GIB, "rack": f"{name}-rack"}
        place = {"datacenter": "dc", "power_domain": "pd", "address": "127.0.0.1"}
        watts = {"idle_watts": 100, "peak_watts": 300}
        enrolment = Enrolment(
            protocol=PROTOCOL,
            version="0",
            agent_id=name,
            facts=HostFacts(name=name, **usual | place | watts | facts),
            drivers=list(drivers),
            features=list(features),
        )
        self.run(hosts.enrol, enrolment, "local")
        self.hosts += [name] * (name not in self.hosts)
        self.beat()

    def entitle(self, name, **fields):
        self.run(entitlements.apply_entitlement, SYSTEM, EntitlementSpec(name=name, **fields))

    def submit(self, name, **fields):
        usual = {"command": ["run"], "resources": {"cpu": 1}, "update": {"min_healthy": 0}}
        spec = parse_job({"kind": "job", "name": name, **usual, **fields})
        self.run(job_commands.apply, job_commands.Origin(SYSTEM), spec)

    def apply(self, name, **fields):
        self.submit(name, **fields)
        self.settle()

    def status(self, job):
        return self.run(job_status, SYSTEM, job)

    def places(self, job):
        return sorted(task.host for task in self.status(job).tasks if task.state == "running")

    def events(self, kind):
        rows = self.sql("SELECT message FROM events WHERE kind = %(kind)s ORDER BY id", kind=kind)
        return [message for (message,) in rows]

    def settle(self):
        """Runs the gate and the hosts until no task or operation changes any more."""
        seen, stored = None, (self.database, self.settings)
        for _ in range(60):
            for job, shard, epoch in self.sql(
                "SELECT j.name, e.shard, e.shard_epoch FROM jobs j "
                "JOIN entitlements e ON e.name = j.entitlement"
            ):
                given = RoundInput(job=job, shard=shard or "", shard_epoch=epoch)
                for _ in range(3):
                    if not job_control.round_for(*stored, given, self._fleet).allocate:
                        break
                    job_control.allocate_for(*stored, self._fleet, given)
            self.beat()
            before, seen = (
                seen,
                self.sql(
                    "SELECT t.job, t.index, t.generation, t.serving, o.number, o.state, o.to_host "
                    "FROM tasks t LEFT JOIN operations o USING (job, index) ORDER BY 1, 2, 5"
                ),
            )
            if before == seen:
                return
        raise AssertionError("the gate does not come to rest")

    def finish(self, job, exit_code=0):
        """Ends a batch job's running tasks."""
        self.beat({job: exit_code})
        self.settle()

    def beat(self, exits=None):
        """Every host starts what is meant to run, stops the rest, and reports its load."""
        self._serial += 1
        reports = {host: [] for host in self.hosts}
        used = {host: [] for host in self.hosts}
        for host, job, index, generation, wanted in self.sql(
            "SELECT a.host, job, index, a.generation, t.serving AND t.generation = a.generation "
            "FROM attempts a LEFT JOIN tasks t USING (job, index) WHERE a.state != 'exited' "
            "AND a.host = ANY(%(hosts)s)",
            hosts=self.hosts,
        ):
            task, code = (
                {"job": job, "index": index},
                (exits or {}).get(job, None if wanted else 143),
            )
            state = {"state": "running" if code is None else "exited", "exit_code": code}
            state |= {"generation": generation, "healthy": job not in self.sick}
            reports[host].append(task | state | {"serial": self._serial})
            milli = self.cpu.get((job, index), self.cpu.get(job, 0))
            if code is None and milli is not None:
                used[host].append(task | {"cpu_milli": milli, "memory": 0})
        beats = [
            Heartbeat(
                host=host,
                agent_id=host,
                boot_id="1",
                full=True,
                serial=self._serial,
                attempts=reports[host],
                usage={"tasks": used[host]},
            )
            for host in self.hosts
        ]
        self.run(heartbeats.record_reports, beats)
        for beat in beats:
            self.leases.grant(lease := Lease(beat.host, (beat.agent_id, beat.boot_id, None), 0))
            lease.renew(beat)

    def hear(self, host):
        """A heartbeat that reports nothing."""
        self.sql(
            "UPDATE beats SET seen_at = %(now)s WHERE host = %(host)s RETURNING host",
            now=self.now,
            host=host,
        )

    def usage(self):
        """What the brokers would say of the hosts that still send heartbeats."""
        found = self.leases.answer(ReadHosts(tasks=True), self.hosts).hosts
        return {name: host.usage for name, host in found.items()}

    def job_usage(self, tasks=None):
        hosts = [name for name in self.hosts if tasks is None or name in tasks]
        return self.leases.answer(SumJobs(tasks=tasks), hosts).jobs
