"""A region in memory, around the product's own gate, allocator and ledger.

The hosts here keep their own truth about what runs, apart from the control plane's records, so a
check can compare the two. Time moves only when a test moves it.
"""

from copy import copy
from dataclasses import dataclass, field
from random import Random

from opentwine.formats.documents import parse_job
from opentwine.planning import allocator
from opentwine.planning.accounts import DoesNotFit, EntitlementAccount, HostAccount, OverQuota
from opentwine.planning.gate import records as r
from opentwine.planning.gate.inputs import as_referenced
from opentwine.planning.gate.round import run_round
from opentwine.planning.gate.state import JobState
from opentwine.planning.reservation import reserve_room
from opentwine.schemas.messages import job_control as c
from opentwine.schemas.messages.agent_api import Peer
from opentwine.schemas.messages.host_steps import FetchedImage
from opentwine.schemas.pool import EntitlementSpec
from opentwine.schemas.taskcontrol import Response
from opentwine.store.gate.ledger import Ledger, LockedHost

GIB = 2**30
DIGEST = "sha256:" + "0" * 64


@dataclass
class Process:
    generation: int
    spec: object
    ports: dict
    volume_id: int
    state: str = "preparing"
    healthy: bool = False
    exit_code: int | None = None
    restarts: int = 0
    age: int = 0


@dataclass
class Machine:
    """A host as it really is."""

    view: r.Host
    cpu: int = 8000
    memory: int = 32 * GIB
    reachable: bool = True
    # Every process of each slot that has not been torn down, oldest first.
    slots: dict = field(default_factory=dict)
    floor: dict = field(default_factory=dict)
    volumes: set = field(default_factory=set)
    busy_ports: set = field(default_factory=set)

    def running(self):
        for slot, processes in self.slots.items():
            yield from ((slot, p) for p in processes if p.state in ("running", "stopping"))

    def stop_up_to(self, slot, generation):
        self.floor[slot] = max(self.floor.get(slot, 0), generation)
        for process in self.slots.get(slot, ()):
            if process.generation <= generation and process.state != "exited":
                process.state = "stopping" if process.state != "preparing" else "exited"
                process.healthy = False


class Job:
    """A job's state, and what its workflow would hold."""

    def __init__(self, state):
        self.state = state
        self.news = c.News()
        self.offer = None
        self.resend = False
        self.controller = approve_all
        self.requests = []
        self.events = []


def approve_all(request):
    return Response(ack=[op.id for op in request.pending])


class World:
    def __init__(self, hosts=6, seed=0, **machine):
        self.now = 1_000_000.0
        self.random = Random(seed)
        self.machines, self.hosts = {}, {}
        for _ in range(hosts):
            self.add_host(**machine)
        self.entitlements = {}
        self.entitle("default")
        self.jobs = {}
        self.holds_made = 0
        self.deleted_volumes = []
        self.starts = []
        self.on_round = lambda job, given, before: None

    def add_host(self, **machine):
        n = len(self.hosts)
        place = {"datacenter": f"dc-{n % 3}", "power_domain": "pd", "rack": f"rack-{n}"}
        view = r.Host(f"host-{n}", f"127.0.9.{n + 1}", **place, seen_at=self.now)
        self.hosts[view.name], self.machines[view.name] = view, Machine(view, **machine)

    def entitle(self, name, **fields):
        self.entitlements[name] = EntitlementSpec.model_validate({"name": name, **fields})

    def apply(self, name="job", *, is_revert=False, **fields):
        return self.submit(parse_job({"name": name, "command": ["run"], **fields}), is_revert)

    def submit(self, spec, is_revert=False):
        if spec.name not in self.jobs:
            state = JobState(self.now, r.Job(spec.name, revision=0), {}, hosts=self.hosts)
            self.jobs[spec.name] = Job(state)
        state = self.jobs[spec.name].state
        job, number = state.job, state.job.revision + 1
        in_use = {job.revision, *(task.revision for task in state.tasks.values())} - {0}
        if is_revert:
            in_use.add(job.stable_revision)
        twins = [n for n in in_use if state.revisions[n].spec.task_part() == spec.task_part()]
        twin = state.revisions[max(twins)] if twins else None
        state.revisions[number] = r.Revision(
            number, spec, twin.task_version if twin else number, twin and twin.image_digest
        )
        state.now = self.now
        if spec.type == "batch" and not twin:
            job.restart_before = state.next_generation()
        job.revision, job.count, job.entitlement = number, spec.count, spec.entitlement
        job.goal, job.gone = "run", False
        state.rollout = r.Rollout(number, "running", self.now, is_revert=is_revert)
        return self.jobs[spec.name]

    def hold(self, host, cause="maintenance", **fields):
        self.holds_made += 1
        hold = r.Hold(self.holds_made, cause, owner=f"{cause}/{self.holds_made}", **fields)
        self.hosts[host].holds.append(hold)
        return hold

    def end_hold(self, host, hold):
        self.hosts[host].holds = [each for each in self.hosts[host].holds if each.id != hold.id]

    def is_clear(self, host, hold):
        return all(hold.id in p.cleared_for for _, p in self.placements_on(host) if p.shape)

    def placements_on(self, host):
        return [
            (job, placement)
            for job in self.jobs.values()
            for placement in job.state.placements.values()
            if placement.host == host
        ]

    def cut_off(self, host, *, power_off=False, lost=False):
        machine = self.machines[host]
        machine.reachable, machine.view.silent = False, True
        machine.view.lost |= lost
        for _, process in list(machine.running()) if power_off else ():
            process.state, process.healthy, process.exit_code = "exited", False, None

    def fence(self, host):
        self.cut_off(host, power_off=True, lost=True)
        self.hosts[host].fenced = True

    def reconnect(self, host):
        machine = self.machines[host]
        for name, job in self.jobs.items():
            for leftover in job.state.leftovers:
                if leftover.host == host:
                    machine.stop_up_to((name, leftover.index), leftover.generation)
        machine.reachable = True
        machine.view.silent = machine.view.lost = machine.view.fenced = False
        self.report(machine)

    def run(self, until=None, steps=400):
        """Moves on until the condition holds, or else until every job is idle."""
        for _ in range(steps):
            idle = self.step()
            if until() if until else idle:
                return
        waits = {name: job.state.job.waiting for name, job in self.jobs.items()}
        raise AssertionError(f"still going after {steps} steps: {waits}")

    def idle_for(self, seconds):
        for _ in range(seconds):
            self.step()

    def step(self):
        self.now += 1
        for machine in self.machines.values():
            self.live(machine)
        idle = True
        for job in self.jobs.values():
            self.answer(job)
            idle &= self.round(job)
        return idle

    def live(self, machine):
        """One second on a host."""
        for slot, processes in machine.slots.items():
            for at, process in enumerate(processes):
                behaviour = process.spec.env.get("ACT", "")
                if process.state == "stopping":
                    process.state, process.exit_code = "exited", 143
                elif process.state == "preparing":
                    if all(older.state == "exited" for older in processes[:at]):
                        self._launch(machine, slot, process)
                elif process.state == "running":
                    process.age += 1
                    process.healthy = behaviour != "sick"
                    if process.spec.type == "batch" and behaviour != "long" and process.age > 2:
                        process.state, process.healthy = "exited", False
                        process.exit_code = int(behaviour == "sick")
        if machine.reachable:
            self.report(machine)

    def _launch(self, machine, slot, process):
        if machine.busy_ports.intersection(process.ports.values()):
            process.state = "exited"
            return
        process.state = "running"
        self.starts.append((*slot, machine.view.name))
        if process.volume_id:
            machine.volumes.add(process.volume_id)

    def report(self, machine):
        machine.view.seen_at = self.now
        for (name, index), processes in machine.slots.items():
            attempt = self.jobs[name].state.attempts.get(index)
            for process in processes:
                if attempt and attempt.generation == process.generation:
                    self._copy_report(machine, process, attempt)

    def _copy_report(self, machine, process, attempt):
        if not attempt.serial or attempt.healthy != process.healthy:
            attempt.changed_at = self.now
        if attempt.started_at is None and (process.state == "running" or process.age):
            attempt.started_at = self.now
        attempt.serial += 1
        attempt.state, attempt.healthy = process.state, process.healthy
        attempt.exit_code, attempt.restarts = process.exit_code, process.restarts
        if process.state == "exited" and attempt.started_at is None:
            busy = machine.busy_ports
            attempt.ports_in_use = [name for name, port in process.ports.items() if port in busy]

    def answer(self, job):
        if job.offer:
            request, job.offer = job.offer.request, None
            job.requests.append(request)
            response = job.controller(request)
            job.news.answer = c.Answer(
                sequence=request.sequence, response=response, fault="" if response else "is silent"
            )

    def round(self, job, *, lose_result=False):
        """Runs rounds as JobControl would without waiting. True if the job is then idle."""
        state = job.state
        if state.rollout and state.rollout.state == "reverting":
            self.submit(state.revisions[state.job.stable_revision].spec, is_revert=True)
        for _ in range(12):
            self._load(state)
            news, job.news = job.news, c.News()
            given = c.RoundInput(job=state.job.name, news=news, calling=job.offer is not None)
            given.resend, job.resend = job.resend, False
            before = {index: copy(task) for index, task in state.tasks.items()}
            result = run_round(state, given)
            job.events += state.events
            self.on_round(job, given, before)
            if lose_result:
                return False
            job.offer = result.offer or job.offer
            self._carry_out(job, result)
            if not result.allocate:
                return result.again is None and not job.offer and job.news == c.News()
            self._load(state)
            reserve_room(state, self.books())
        raise AssertionError(f"{state.job.name} asks for the allocator without end")

    def books(self):
        return Books(self)

    def refresh(self):
        for name, host in self.hosts.items():
            self._refresh(name, host)

    def _load(self, state):
        state.now, state.again = self.now, None
        state.events, state.begun, state.approved = [], [], []
        state.pools = {name: spec.share or name for name, spec in self.entitlements.items()}
        self.refresh()
        for name in {job for each in state.revisions.values() for job in each.references.jobs}:
            tasks = sorted(self.jobs[name].state.tasks.items()) if name in self.jobs else []
            peers = [Peer(index=index, **task.place) for index, task in tasks if task.place]
            state.referenced.pop(name, None)
            if peers:
                state.referenced[name] = as_referenced(peers)

    def _refresh(self, name, host):
        tenants = [p for _, p in self.placements_on(name) if p.tenant]
        host.tenants = len(tenants)
        host.user = host.user if tenants else None
        wiped = host.drain and host.drain.destroys_state
        host.others_remain = any(
            (p.shape and not p.cleared_for) or (p.volume_id and wiped) for p in tenants
        )
        unclean = any(
            each.may_run and each.host == name
            for job in self.jobs.values()
            for each in job.state.leftovers
        )
        held = any(hold.phase != "notice" for hold in host.holds)
        host.closed = "unavailable" if host.silent or unclean or held else ""

    def _carry_out(self, job, result):
        name, state = job.state.job.name, job.state
        for command in (*result.stops, *result.starts, *result.cleanups, *result.fetches):
            machine = self.machines[command.host]
            if isinstance(command, c.Fetch):
                job.news.fetched.append(self._fetch(machine, command))
            elif not machine.reachable:
                job.news.unreached.append(command.host)
            elif isinstance(command, c.Cleanup):
                gone = [each for each in command.leftovers if self._tear_down(machine, each)]
                job.news.cleaned.append(c.Cleanup(host=command.host, leftovers=gone))
            else:
                for attempt in command.attempts:
                    self._command(
                        machine, state, (name, attempt.index), attempt.generation, command
                    )

    def _fetch(self, machine, command):
        result = FetchedImage(digest=DIGEST)
        if "missing" in command.request.image:
            result = FetchedImage(error="no such image", permanent=True)
        elif not machine.reachable:
            result = FetchedImage(error="no answer")
        return c.Fetched(
            host=command.host, revision=command.revision, result=result, answered=machine.reachable
        )

    def _command(self, machine, state, slot, generation, command):
        processes = machine.slots.setdefault(slot, [])
        if all(process.generation != generation for process in processes):
            attempt = state.attempts[slot[1]]
            volume_id = state.placements[slot[1], attempt.host].volume_id
            spec = state.revisions[attempt.revision].spec
            processes.append(Process(generation, spec, attempt.ports, volume_id))
        newest_to_stop = generation if isinstance(command, c.Stop) else generation - 1
        machine.stop_up_to(slot, max(newest_to_stop, machine.floor.get(slot, 0)))

    def _tear_down(self, machine, leftover):
        slot = (leftover.job, leftover.index)
        machine.stop_up_to(slot, leftover.generation)
        processes = machine.slots.get(slot, [])
        if any(p.generation <= leftover.generation and p.state != "exited" for p in processes):
            return False
        machine.slots[slot] = [p for p in processes if p.generation > leftover.generation]
        if leftover.delete_volume in machine.volumes:
            machine.volumes.remove(leftover.delete_volume)
            self.deleted_volumes.append((*slot, machine.view.name))
        return True

    def healthy(self, name="job"):
        """Index and host of each process of the job that really serves."""
        return sorted(
            (slot[1], host)
            for host, machine in self.machines.items()
            for slot, process in machine.running()
            if slot[0] == name and process.healthy
        )


class Books(Ledger):
    """The product's ledger, on accounts that are summed afresh from every job's placements."""

    def __init__(self, world):
        self.world, self.owners, self.hosts = world, self, {}
        self._random = world.random
        self.entitlements = {
            name: EntitlementAccount(spec, spec.share or name)
            for name, spec in world.entitlements.items()
        }
        for name, machine in world.machines.items():
            account = HostAccount(name, machine.cpu, machine.memory, 1000 * GIB)
            self.hosts[name] = LockedHost(account, machine.view, machine.view.closed)
            for _, placement in world.placements_on(name):
                self._book(None, placement)
            if machine.view.user:
                self.entitlements[machine.view.user].hosts_used += 1

    def admit(self, host, pool):
        if host.user not in (None, pool):
            raise DoesNotFit(f"{host.name} belongs to another entitlement")
        if host.user is None:
            if self.entitlements[pool].claimable == 0:
                raise OverQuota("no more hosts")
            self.entitlements[pool].hosts_used += 1
            host.user = pool

    def propose(self, demand, *, is_new_work):
        fleet = allocator.Fleet()
        fleet.update(map(self.fleet_host, self.hosts))
        return allocator.allocate(fleet, demand)

    def fleet_host(self, name):
        account, view = self.hosts[name].account, self.world.hosts[name]
        return allocator.Host(
            name,
            account.cpu,
            account.memory,
            account.disk,
            view.datacenter,
            view.power_domain,
            view.rack,
            view.labels,
            cpu_used=account.cpu_used,
            memory_used=account.memory_used,
            disk_used=account.disk_used,
            user=view.user,
            closed=view.closed,
        )

    def open(self, hosts, *, ports, wait):
        pass

    def ruled_out(self, revision):
        return {
            f"port {port} is taken": [n for n, h in self.hosts.items() if port in h.account.ports]
            for port in revision.spec.ports.values()
            if port != "auto"
        }

    def avoided(self):
        return [name for name, machine in self.world.machines.items() if machine.busy_ports]
