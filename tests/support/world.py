"""A region in memory, around the product's own commands, gate, allocator and accounts.

The hosts here keep their own truth about what runs, apart from the control plane's records, so a
check can compare the two. Time moves only when a test moves it.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from random import Random

from opentwine.formats.documents import parse_job
from opentwine.planning import allocator, drains, jobs
from opentwine.planning import hosts as host_rules
from opentwine.planning import records as r
from opentwine.planning.accounts import EntitlementAccount, HostAccount
from opentwine.planning.booking import BookedHost
from opentwine.planning.gate.inputs import Inputs, as_referenced, endpoints_key, endpoints_version
from opentwine.planning.gate.round import run_round
from opentwine.planning.gate.state import JobState
from opentwine.planning.ownership import Ownership, PoolProfile
from opentwine.planning.placement import Placer, reserve_room
from opentwine.planning.profiles import Failures
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.messages import job_control as c
from opentwine.schemas.messages.agent_api import AttemptReport, Peer
from opentwine.schemas.messages.host_steps import FetchedImage
from opentwine.schemas.pool import EntitlementSpec
from opentwine.schemas.taskcontrol import Response
from support.partial_rounds import PartialRounds

GIB = 2**30
DIGEST = "sha256:" + "0" * 64


@dataclass
class Files:
    """A file with the text `sick` makes its task unhealthy, and `refused` fails to load."""

    version: dict
    texts: list
    secrets: dict
    # Job to the indexes that are listed of it.
    listed: dict


@dataclass
class Process:
    generation: int
    spec: object
    ports: dict
    volume_id: int
    # That of its host when it was started.
    address: str
    state: str = "preparing"
    healthy: bool = False
    exit_code: int | None = None
    restarts: int = 0
    age: int = 0
    launched: bool = False
    # The reloadable files that its host has, and those that it uses.
    received: "Files | None" = None
    loaded: "Files | None" = None
    reload_error: str = ""


@dataclass
class Machine:
    """A host as it really is."""

    view: r.Host
    cpu: int = 8000
    memory: int = 32 * GIB
    gpus: int = 0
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
        self.results = c.Results()
        self.offer = None
        self.resend = False
        self.controller = approve_all
        self.requests = []
        self.events = []
        self.partial_rounds = PartialRounds()


def approve_all(request):
    return Response(ack=[op.id for op in request.pending])


class World:
    def __init__(self, hosts=6, seed=0, **machine):
        self.now = 1_000_000.0
        self.random = Random(seed)
        self.machines, self.hosts, self.ownership = {}, {}, {}
        self.secrets, self.rollouts_made = {}, 0
        for _ in range(hosts):
            self.add_host(**machine)
        self.entitlements = {}
        self.entitle("default")
        self.jobs = {}
        self.drains_made, self._reviewed = 0, []
        self.deleted_volumes = []
        self.starts = []
        self.on_round = lambda job, given, before: None
        self.on_stop = lambda job, index, process: None

    def add_host(self, **machine):
        n = len(self.hosts)
        place = {"datacenter": f"dc-{n % 3}", "power_domain": "pd", "rack": f"rack-{n}"}
        view = r.Host(f"host-{n}", f"127.0.9.{n + 1}", **place, seen_at=self.now)
        self.ownership[view.name] = Ownership(view.name)
        self.hosts[view.name], self.machines[view.name] = view, Machine(view, **machine)

    def entitle(self, name, **fields):
        self.entitlements[name] = EntitlementSpec.model_validate({"name": name, **fields})

    def apply(self, name="job", **fields):
        if name not in self.jobs:
            self.jobs[name] = Job(JobState(self.now, r.Job(name), {}, hosts=self.hosts))
        self.command(name, jobs.apply, parse_job({"name": name, "command": ["run"], **fields}))
        return self.jobs[name]

    def command(self, name, command, *arguments):
        """Runs one of `planning.jobs`' commands, and returns its result."""
        job = self.jobs[name]
        self._load(job.state)
        self.rollouts_made += 1
        known = {
            team: jobs.Entitlement(spec.share or team, spec.opportunistic, self.secrets)
            for team, spec in self.entitlements.items()
        }
        decision = command(job.state, jobs.Context(SYSTEM, known, self.rollouts_made), *arguments)
        self._commit(job, decision.changes)
        return decision.result

    def _commit(self, job, changes, *, booked=False):
        if changes.placements and not booked:
            self.placer().give_back(changes.placements)
        # Tests keep references to the state, so it stays the same object.
        vars(job.state).update(vars(changes.after))
        job.events += changes.after.events

    def drain(self, host, cause="maintenance", **fields):
        """A request whose owner lets tasks stop in place at once. See also `drain_by_rule`."""
        owner = f"{cause}/{self.drains_made + 1}"
        return self.put_drain(host, owner, r.DrainRequest(0, cause, owner=owner, **fields))

    def put_drain(self, host, owner, request):
        view = self.hosts[host]
        before = view.drain_of(owner)
        if request and (before is None or drains.needs_new_id(before, request)):
            self.drains_made += 1
            request = replace(request, id=self.drains_made)
        elif request:
            request = replace(request, id=before.id)
        others = [each for each in view.drains if each.owner != owner]
        view.drains = sorted([*others, *filter(None, [request])], key=lambda each: each.id)
        return request

    def drain_by_rule(self, host, **fields):
        """A drain whose owner applies the rule for drains at each step."""
        request = self.drain(host, phase="notice", stops_allowed=False, **fields)
        self._reviewed.append((host, request.owner))
        return self.review_drain(host, request.owner)

    def review_drain(self, host, owner):
        """What a drain's owner does at each of its steps. Returns the request as it then is."""
        request, states = self.hosts[host].drain_of(owner), self.states_on(host)
        if request.is_active:
            request = drains.check(host, request, states, self.now)
        elif refusal := drains.why_not_begin(host, request, states, self.now):
            request = replace(request, note=refusal)
        else:
            request = drains.begin(request, self.now)
        return self.put_drain(host, owner, request)

    def states_on(self, host):
        states = [job.state for job in self.jobs.values()]
        for state in states:
            state.now = self.now
        return drains.by_host(states).get(host, [])

    def end_drain(self, host, drain):
        self.hosts[host].drains = [each for each in self.hosts[host].drains if each.id != drain.id]

    def is_clear(self, host, drain):
        drain = self.hosts[host].drain_of(drain.owner) or drain
        return all(drain.id in p.cleared_for for _, p in self.placements_on(host) if p.shape)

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
        self._name_state(machine.view)
        for _, process in list(machine.running()) if power_off else ():
            process.state, process.healthy, process.exit_code = "exited", False, None

    def fence(self, host):
        self.cut_off(host, power_off=True, lost=True)
        self.hosts[host].fenced = True

    def reconnect(self, host):
        machine = self.machines[host]
        for name, job in self.jobs.items():
            for leftover in job.state.cleanups:
                if leftover.host == host:
                    machine.stop_up_to((name, leftover.index), leftover.generation)
        machine.reachable = True
        machine.view.silent = machine.view.lost = machine.view.fenced = False
        self._name_state(machine.view)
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
        for host, owner in self._reviewed:
            self.review_drain(host, owner)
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
                    self._reload(process)
                    process.healthy = "sick" not in (behaviour, *process.loaded.texts)
                    if process.spec.type == "batch" and behaviour != "long" and process.age > 2:
                        process.state, process.healthy = "exited", False
                        process.exit_code = int(behaviour == "sick")
        if machine.reachable:
            self.report(machine)

    def _reload(self, process):
        is_refused = process.received != process.loaded and "refused" in process.received.texts
        process.reload_error = "its command failed" if is_refused else ""
        process.loaded = process.loaded if is_refused else process.received

    def _launch(self, machine, slot, process):
        if machine.busy_ports.intersection(process.ports.values()):
            process.state = "exited"
            return
        process.state, process.launched, process.loaded = "running", True, process.received
        self.starts.append((*slot, machine.view.name))
        if process.volume_id:
            machine.volumes.add(process.volume_id)

    def report(self, machine):
        machine.view.seen_at = self.now
        for (name, index), processes in machine.slots.items():
            attempts = self.jobs[name].state.attempts
            for process in processes:
                if index in attempts and attempts[index].generation == process.generation:
                    serial = attempts[index].serial + 1
                    report = self._report_of(machine, (name, index), process, serial)
                    attempts[index] = host_rules.after_report(attempts[index], report, self.now)

    def _report_of(self, machine, slot, process, serial):
        refused = process.state == "exited" and not process.launched
        busy = [name for name, port in process.ports.items() if port in machine.busy_ports]
        return AttemptReport(
            job=slot[0],
            index=slot[1],
            generation=process.generation,
            serial=serial,
            state=process.state,
            healthy=process.healthy,
            restarts=process.restarts,
            exit_code=process.exit_code,
            ports_in_use=busy if refused else [],
            received=process.received.version,
            loaded=process.loaded.version if process.loaded else {},
            reload_error=process.reload_error,
        )

    def _name_state(self, host):
        state = "lost" if host.lost else "suspect" if host.silent else "healthy"
        if state != host.state:
            host.state, host.state_since = state, self.now

    def answer(self, job):
        if job.offer:
            request, job.offer = job.offer.request, None
            job.requests.append(request)
            response = job.controller(request)
            job.results.answer = c.Answer(
                sequence=request.sequence, response=response, fault="" if response else "is silent"
            )

    def round(self, job, *, lose_result=False):
        """Runs rounds as JobControl would without waiting. True if the job is then idle."""
        state = job.state
        if state.rollout and state.rollout.state == "reverting":
            self.command(state.job.name, jobs.revert_automatically, state.rollout.id)
        for _ in range(12):
            self._load(state)
            results, job.results = job.results, c.Results()
            given = c.RoundInput(job=state.job.name, results=results, calling=job.offer is not None)
            given.resend, job.resend = job.resend, False
            before = state.tasks
            changes, result = run_round(state, given)
            job.partial_rounds.check(given, changes, result)
            self._commit(job, changes)
            self.on_round(job, given, before)
            if lose_result:
                return False
            job.offer = result.offer or job.offer
            self._carry_out(job, result)
            if not result.allocate:
                return result.again is None and not job.offer and job.results == c.Results()
            self._load(state)
            self._commit(job, reserve_room(state, self.placer()), booked=True)
            job.partial_rounds.after_allocation(state)
        raise AssertionError(f"{state.job.name} asks for the allocator without end")

    def placer(self):
        return MemoryPlacer(self)

    def refresh(self):
        placed, unclean = {name: {} for name in self.hosts}, set()
        for name, job in self.jobs.items():
            unclean.update(each.host for each in job.state.cleanups if each.may_run)
            for placement in job.state.placements.values():
                placed[placement.host][name, placement.index] = placement
        for name, host in self.hosts.items():
            self._refresh(host, placed[name].values(), unclean=name in unclean)
            self._measure(host, placed[name])

    def _load(self, state):
        state.now = self.now
        state.pools = {name: spec.share or name for name, spec in self.entitlements.items()}
        state.required = {name: spec.require for name, spec in self.entitlements.items()}
        self.refresh()
        state.healthy = {name: self.endpoints(name) for name in state.job.watches}
        state.clients = self._clients(state.job.name)
        for name in {job for each in state.revisions.values() for job in each.references.jobs}:
            tasks = sorted(self.jobs[name].state.tasks.items()) if name in self.jobs else []
            peers = [Peer(index=index, **task.place) for index, task in tasks if task.place]
            state.referenced.pop(name, None)
            if peers:
                state.referenced[name] = as_referenced(peers)

    def endpoints(self, name):
        state = self.jobs[name].state if name in self.jobs else None
        return [
            Peer(
                index=index, host=each.host, address=self.hosts[each.host].address, ports=each.ports
            )
            for index, each in (sorted(state.attempts.items()) if state else ())
            if state.tasks[index].serving and each.healthy and not self.hosts[each.host].lost
        ]

    def _clients(self, name):
        clients = [job.state for job in self.jobs.values() if name in job.state.job.watches]
        version = clients and endpoints_version(self.endpoints(name))
        return {
            state.job.name: sum(
                any(
                    files.get(endpoints_key(name), version) != version
                    for files in (a.loaded, a.received)
                )
                for a in (state.attempts[peer.index] for peer in self.endpoints(state.job.name))
            )
            for state in clients
        }

    def files_of(self, state, index):
        """What the task's host would be sent now."""
        revision = state.revisions[state.tasks[index].revision]
        if not revision.reloads:
            return Files({}, [], {}, {})
        listed = {name: [p.index for p in peers] for name, peers in state.healthy.items()}
        texts = [file.text for file in revision.spec.files.values()]
        version = Inputs(state).files_version(revision.number)
        return Files(version or {}, texts, revision.secret_versions, listed)

    def _refresh(self, host, placements, *, unclean):
        ownership = self.ownership[host.name]
        host.tenants = sum(placement.tenant for placement in placements)
        host.pool, host.ready = ownership.pool, ownership.ready
        host.others_remain = host_rules.others_remain(placements, host.active_drain)
        self._name_state(host)
        host.closed = host_rules.why_closed(host.state, host.drains, old_tasks=unclean)

    def _measure(self, host, placed):
        machine, used = self.machines[host.name], [0, 0, 0]
        size = host.cpu, host.memory, host.disk = machine.cpu, machine.memory, 1000 * GIB
        for each in placed.values():
            used = [used[0] + each.cpu, used[1] + each.memory, used[2] + each.disk]
        host.gpus, host.over_committed = machine.gpus, host_rules.why_over_committed(size, used)
        host.excess = host_rules.excess(host, placed) if host.over_committed else frozenset()

    def _carry_out(self, job, result):
        name, state = job.state.job.name, job.state
        commands = (*result.stops, *result.starts, *result.reloads, *result.cleanups)
        for command in (*commands, *result.fetches):
            machine = self.machines[command.host]
            if isinstance(command, c.Fetch):
                job.results.fetched.append(self._fetch(machine, command))
            elif not machine.reachable:
                job.results.unreached.append(command.host)
            elif isinstance(command, c.Reload):
                for attempt in command.attempts:
                    for process in machine.slots[name, attempt.index]:
                        if process.generation == attempt.generation:
                            process.received = self.files_of(state, attempt.index)
            elif isinstance(command, c.Cleanup):
                gone = [each for each in command.leftovers if self._tear_down(machine, each)]
                job.results.cleaned.append(c.Cleanup(host=command.host, leftovers=gone))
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
            processes.append(
                Process(generation, spec, attempt.ports, volume_id, machine.view.address)
            )
            processes[-1].received = self.files_of(state, slot[1])
        newest_to_stop = generation if isinstance(command, c.Stop) else generation - 1
        for process in processes:
            if process.generation <= newest_to_stop and process.state == "running":
                self.on_stop(self.jobs[slot[0]], slot[1], process)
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


class MemoryPlacer(Placer):
    """The product's accounts, summed afresh from every job's placements."""

    def __init__(self, world):
        super().__init__(world.now, world.random)
        self.world, owned = world, world.ownership.values()
        for name, spec in world.entitlements.items():
            used = sum(name in (each.owner, each.lent_to) for each in owned)
            self.entitlements[name] = EntitlementAccount(spec, spec.share or name, used)
        for name, machine in world.machines.items():
            account = HostAccount(name, machine.cpu, machine.memory, 1000 * GIB, machine.gpus)
            account.gpus_used = [0] * machine.gpus
            self.hosts[name] = BookedHost(account, world.ownership[name], machine.view.closed)
        for job in world.jobs.values():
            for placement in job.state.placements.values():
                self.book(None, placement)

    def lock_entitlements(self, names):
        pass

    def lock_hosts(self, names, *, ports=False, wait=True):
        pass

    def profile_of(self, pool):
        return PoolProfile()

    def fleet(self):
        fleet = allocator.Fleet()
        fleet.update(map(self.fleet_host, self.hosts))
        return nullcontext(fleet)

    def fleet_host(self, name):
        account, view, own = (
            self.hosts[name].account,
            self.world.hosts[name],
            self.hosts[name].ownership,
        )
        return allocator.Host(
            name,
            account.cpu,
            account.memory,
            account.disk,
            view.datacenter,
            view.power_domain,
            view.rack,
            view.labels,
            gpus_used=account.gpus_used[: account.gpus],
            cpu_used=account.cpu_used,
            memory_used=account.memory_used,
            disk_used=account.disk_used,
            user=own.pool,
            lender=own.owner if own.offered and not own.lent_to else None,
            profile=own.profile,
            closed=view.closed,
            features=view.features,
        )

    def ruled_out(self, revision, *, borrows):
        taken = {
            f"port {port} is taken": [n for n, h in self.hosts.items() if port in h.account.ports]
            for port in revision.spec.host_ports.values()
            if port != "auto"
        }
        kept = [name for name, host in self.hosts.items() if host.ownership.kept_until > self.now]
        return taken | ({"recalled a moment ago": kept} if borrows else {})

    def avoided(self, pool):
        return [name for name, machine in self.world.machines.items() if machine.busy_ports]

    def failures_of(self, profile):
        return Failures()

    def not_set_up(self, pool):
        return []

    def lent_hosts(self, demand):
        return []

    def unused_hosts(self, pool):
        return []

    def recall(self, wanted, how):
        assert not wanted
