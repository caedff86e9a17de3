"""Profile switches, in the order of their workflows, on hosts that know what they really have."""

from opentwine.planning import profiles
from opentwine.schemas.messages.host_steps import ProfileOutcome
from opentwine.schemas.names import FREE_POOL

_KEEP_PROFILE_FOR = 3


class Switches:
    def __init__(self, region):
        self.region = region
        # The hosts' own truth: their profiles, whose files they hold, and which refuse the profile.
        self.applied = dict.fromkeys(region.hosts)
        self.used_by = dict.fromkeys(region.hosts)
        self.faulty = set()
        self._setups = {name: profiles.Setup(name) for name in region.hosts}
        # The pool that chose each host that is in a switch, and the requests on their way.
        self._chosen_by, self._asked = {}, {}
        region.on_launch = self.check_launch

    def change_profile(self, _):
        self.region.profile_version += 1
        self._reset_failures()

    def spoil_host(self, _):
        self.faulty ^= {self.region.random.choice(sorted(self.region.hosts))}
        return sorted(self.faulty)

    def heal(self):
        self.faulty.clear()
        self._reset_failures()

    def _reset_failures(self):
        self.region.profile_failures, self.region.halted = {}, False

    def _candidate(self, name):
        region = self.region
        target = region.profile_of(region.ownership[name].profile_pool)
        host = (region.hosts[name], region.ownership[name], self._setups[name])
        return profiles.Candidate(*host, target, region.failures_of(target.profile))

    def step(self):
        for name in [name for name in self._asked if self.region.machines[name].reachable]:
            self._apply(name, self._asked.pop(name))
        for pool in ("default", "small", "spot", FREE_POOL):
            self._choose(pool)
        for name in list(self._chosen_by):
            if name not in self._asked:
                self._switch(name)

    def _is_behind(self, name):
        each = self._candidate(name)
        return not (each.ownership.ready and each.ownership.has(each.target))

    def _choose(self, pool):
        region, owner = self.region, profiles.owner_of(pool)
        free = [name for name in region.hosts if name not in self._chosen_by]
        own = [n for n in free if region.ownership[n].profile_pool == pool and self._is_behind(n)]
        names = [name for name in free if name in own or region.hosts[name].drain_of(owner)]
        switching = [self._candidate(n) for n, by in self._chosen_by.items() if by == pool]
        choice = profiles.choose(
            pool,
            map(self._candidate, names),
            {name: region.states_on(name) for name in names},
            room=1 - sum(map(profiles.takes_room, switching)),
            keep=_KEEP_PROFILE_FOR,
            now=region.now,
        )
        for name in choice.make_ready:
            region.ownership[name] = profiles.made_ready(
                region.profile_of(pool), region.ownership[name]
            )
        for name, request in choice.requests.items():
            region.put_drain(name, owner, request)
        self._chosen_by |= {name: pool for batch in choice.batches for name in batch}

    def _switch(self, name):
        region, each, jobs = self.region, self._candidate(name), self.region.states_on(name)
        if not profiles.stays_in_switch(each, self._chosen_by[name]):
            self._leave(name)
        elif not profiles.is_empty(each, jobs):
            request = profiles.drain(each, "switch", jobs, region.now, others_wait=True)
            region.seen["host drained for a profile"] += request.began_at == region.now
            if not region.put_drain(name, request.owner, request).is_active:
                region.seen["drain given up"] += 1
                self._leave(name)
        elif not profiles.why_not_yet(each, jobs):
            self._setups[name], region.ownership[name] = profiles.request(
                each, region.now, kernel_args=False
            )
            # A request may arrive late. What was agreed when it was sent holds for it.
            self._asked[name] = dict(region.machines[name].running()).keys() - region.unexcused_on(
                name
            )

    def _leave(self, name):
        owner = profiles.owner_of(self._chosen_by.pop(name))
        if (request := self.region.hosts[name].drain_of(owner)) and request.is_active:
            self.region.put_drain(name, owner, None)

    def _apply(self, name, left):
        region, setup = self.region, self._setups[name]
        disturbed = [slot for slot in region.unexcused_on(name) if slot not in left]
        disturbed = [slot for slot in disturbed if slot[0] != "monitor"]
        assert not disturbed, f"{name} was switched under {disturbed}"
        fails = setup.profile and name in self.faulty
        self._setups[name] = profiles.after_reply(
            setup, ProfileOutcome(state="failed" if fails else "verified")
        )
        if fails:
            region.ownership[name] = profiles.after_failure(self._candidate(name))
            region.profile_failures[name] = "it is faulty"
            region.halted |= profiles.halts(len(region.profile_failures), 0)
            region.seen["switch failed"] += 1
            return
        self.applied[name] = setup.profile
        self.used_by[name] = None if setup.clear else self.used_by[name]
        region.ownership[name] = profiles.after_success(self._candidate(name))
        region.seen["host cleared" if setup.clear else "host switched"] += 1

    def check_launch(self, machine, process):
        if process.spec.type == "system":
            return
        name, pool = machine.view.name, self.region.pool_of(process.spec)
        wanted = self.region.profile_of(pool).profile
        assert self.applied[name] == wanted, (
            f"a task of {pool} started on {name} without its profile"
        )
        earlier, self.used_by[name] = self.used_by[name], pool
        is_handoff = earlier not in (None, pool) and "spot" in (earlier, pool)
        assert not is_handoff, f"{name} went from {earlier} to {pool} without being cleared"

    def check(self):
        for name, host in self.region.ownership.items():
            if host.ready and host.pool:
                assert name not in self._asked, f"{name} takes tasks while it is being switched"

    def unfinished(self):
        """A host is excused only if the rule for drains refuses it, and says so."""
        found = []
        for name in filter(self._is_behind, self.region.hosts):
            pool = self.region.ownership[name].profile_pool
            request = self.region.hosts[name].drain_of(profiles.owner_of(pool))
            if not (request and request.note and self.region.cannot_be_emptied(name, request)):
                found.append(f"{name} never gets the profile of {pool}")
        return found
