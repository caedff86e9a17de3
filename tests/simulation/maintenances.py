"""Maintenances, in the order of their workflows. What they threaten a host with is really done."""

from contextlib import suppress
from dataclasses import replace

from opentwine.planning.maintenance import commands, hosts, wave
from opentwine.planning.maintenance.model import BEGUN, UNDER_WAY, MaintenanceState, fault_domain
from opentwine.schemas.errors import Conflict
from opentwine.schemas.maintenance import MaintenanceSpec
from opentwine.schemas.messages.host_steps import ActionOutcome

_TIMEOUT, _WORK_SECONDS = 12, 3


class Maintenances:
    """One at a time, as those that share hosts queue."""

    def __init__(self, region):
        self.region, self.state = region, None
        self._went_missing = set()

    def _do(self, transition, *arguments, **keywords):
        region, owner = self.region, f"maintenance/{self.state.maintenance.name}"
        self.state = state = transition(
            replace(self.state, now=region.now, events=[]), *arguments, **keywords
        )
        for name in state.hosts:
            if request := region.put_drain(name, owner, state.requests.get(name)):
                state.requests[name] = request

    def begin(self, _):
        region, pick = self.region, self.region.random.choice
        if self.state:
            return None
        names = sorted(region.random.sample(sorted(region.hosts), pick([1, 3, 7])))
        spec = MaintenanceSpec(
            name=f"work-{region.now:.0f}",
            hosts=names,
            impact=pick(["network", "runtime_state", "runtime_state", "full_state"]),
            max_parallel=pick([1, 2, 3]),
            run="work",
            duration=f"{_WORK_SECONDS}s",
            deadline=pick([None, None, "20s"]),
        )
        self.state = MaintenanceState(
            region.now, _TIMEOUT, commands.create(spec, "test", region.now)
        )
        places = {name: region.hosts[name] for name in names}
        self._do(
            wave.add_hosts,
            {n: fault_domain(h.datacenter, h.power_domain, h.rack) for n, h in places.items()},
        )
        self._do(wave.begin, [])
        return spec

    def steer(self, _):
        command = self.region.random.choice(
            [commands.pause, *[commands.resume] * 2, commands.cancel]
        )
        if self.state:
            with suppress(Conflict):
                self._do(command)
        return command.__name__

    def cancel(self):
        self._do(commands.cancel)

    def heal(self):
        if self.state and self.state.maintenance.is_paused:
            self._do(commands.resume)

    def step(self):
        if not self.state:
            return
        for host in self.state.in_phase(*BEGUN):
            self._maintain(self.region.hosts[host.host])
        prechecks = self._prechecks()
        chosen = [host.host for host in wave.next_hosts(self.state, prechecks)]
        self._do(wave.note_prechecks, prechecks)
        self._do(wave.admit, {name: self.region.states_on(name) for name in chosen})
        self._went_missing -= set(chosen)
        self._do(wave.summarize, may_admit=False)
        assert self.state.maintenance.reason, "a maintenance waits and does not say why"
        if wave.is_complete(self.state):
            self.state = None

    def _prechecks(self):
        region, state = self.region, replace(self.state, now=self.region.now)
        return {
            n: wave.precheck_of(state, region.hosts[n], region.states_on(n)) for n in state.hosts
        }

    def _maintain(self, host):
        region, before = self.region, self.state.hosts[host.name]
        if before.state == "draining":
            self._do(hosts.hand_over, host, region.states_on(host.name))
        elif before.state == "away":
            if region.now >= before.since + _WORK_SECONDS:
                region.reconnect(host.name)
            if action := hosts.action_to_run(self.state, host):
                self._do(hosts.record_action, host, action, ActionOutcome(state="succeeded"))
            self._do(hosts.end_work, host)
        elif before.state == "returning":
            self._do(hosts.reopen, host)
        elif before.state == "restarting":
            self._do(hosts.confirm_tasks, host, {n: job.state for n, job in region.jobs.items()})
        else:
            self._do(hosts.take_back, host)
        change = (before.state, self.state.hosts[host.name].state)
        if change == ("draining", "away"):
            self._do_the_work(host.name)
        self._went_missing |= {host.name} if "missing" in change else set()
        region.seen["host maintained"] += change[1] == "done"
        region.seen["drain given up"] += change == ("draining", "waiting")

    def _do_the_work(self, name):
        region, impact = self.region, self.state.maintenance.impact
        hit = region.unexcused_on(name)
        assert not hit, f"{name} was handed over with {hit} still running"
        if impact == "full_state":
            assert not region.machines[name].volumes, f"{name} was wiped with a volume on it"
        region.cut_off(name, power_off=impact != "network")

    def check(self):
        if self.state:
            busy = [h for h in self.state.in_phase(*UNDER_WAY) if h.host not in self._went_missing]
            assert len(busy) <= self.state.maintenance.spec["max_parallel"], (
                "max_parallel is passed"
            )
            assert len({host.domain for host in busy}) <= 1, (
                "two fault domains are worked on at once"
            )

    def unfinished(self):
        """A host is excused only for a cause of its own, or by a host that is really in its way."""
        if not self.state:
            return []
        stuck = [host for host in self.state.in_phase("draining") if self._needs_a_person(host)]
        return [
            f"{host.host} stays {host.state}: {host.reason}"
            for host in self.state.in_phase("waiting", *BEGUN)
            if host not in stuck and not (host.state == "waiting" and self._may_wait(host, stuck))
        ]

    def _needs_a_person(self, host):
        """The maintenance must say so, and the host must really have data that cannot move."""
        wipes = self.state.maintenance.impact == "full_state"
        return bool(host.blocked and wipes and self._has_fixed_volume(host.host))

    def _has_fixed_volume(self, name):
        placed = self.region.placements_on(name)
        return any(each.volume_id and not job.state.spec.movable for job, each in placed)

    def _may_wait(self, host, stuck):
        name, work = host.host, self.state.maintenance
        if host.blocked:
            return self.region.cannot_be_emptied(name, self.state.request_for(name))
        if stuck and work.impact == "full_state" and self._has_fixed_volume(name):
            return True
        return len(stuck) >= work.spec["max_parallel"] or any(
            other.domain != host.domain for other in stuck
        )
