"""Profile switches, as their planner decides them, on hosts that know what they really have."""

from dataclasses import replace

from opentwine.planning import profiles
from opentwine.schemas.messages.pool_steps import FREE_POOL
from opentwine.store.pooling.ownership import UNVERIFIED
from simulation.region import PROFILE

_KEEP_PROFILE_FOR = 3


class Switches:
    def __init__(self, region):
        self.region = region
        # The hosts' own truth: their profiles, whose files they hold, and which refuse the profile.
        self.applied = dict.fromkeys(region.hosts)
        self.used_by = dict.fromkeys(region.hosts)
        self.faulty = set()
        self._asked = {}
        self._passed_over = {name: [] for name in region.hosts}
        region.on_launch = self.check_launch

    def change_profile(self, _):
        self.region.profile_version += 1
        self.region.profile_failures.clear()

    def spoil_host(self, _):
        self.faulty ^= {self.region.random.choice(sorted(self.region.hosts))}
        return sorted(self.faulty)

    def heal(self):
        self.faulty.clear()
        self.region.profile_failures.clear()

    def step(self):
        for name in [name for name in self._asked if self.region.machines[name].reachable]:
            self._apply(name, *self._asked.pop(name))
        for pool in ("default", "small", "spot", FREE_POOL):
            self._review(pool)

    def _apply(self, name, profile, version, clear, left):
        region, host = self.region, self.region.ownership[name]
        disturbed = [slot for slot in region.unexcused_on(name) if slot not in left]
        disturbed = [slot for slot in disturbed if slot[0] != "monitor"]
        assert not disturbed, f"{name} was switched under {disturbed}"
        if profile and name in self.faulty:
            region.profile_failures.add(name)
            region.seen["switch failed"] += 1
            # It has gone back to what it had, on which the tasks that were stopped start again.
            host.ready |= host.last_user == host.user and self.applied[name] == profile
            return
        self.applied[name] = host.profile = profile
        host.profile_version = version
        if clear:
            self.used_by[name] = host.last_user = None
        region.seen["host cleared" if clear else "host switched"] += 1

    def _review(self, pool):
        region, owner = self.region, f"profile/{pool}"
        target = region.profile_of(pool)
        candidates = [
            self._candidate(name, pool)
            for name, host in region.ownership.items()
            if region.hold_of(name, owner) or (host.keeper == pool and self._is_unsettled(host))
        ]
        halted = bool(target[0]) and profiles.halts(len(region.profile_failures), 0)
        steps = profiles.next_steps(
            candidates, batch=1, halted=halted, keep=_KEEP_PROFILE_FOR, now=region.now
        )
        for name in steps.make_ready:
            host = region.ownership[name]
            host.ready, host.last_user = True, host.user
        for name in steps.pass_over:
            self._passed_over[name].append(region.now)
            region.seen["drain given up"] += 1
        for name in (*steps.end_hold, *steps.pass_over):
            region.end_hold(name, region.hold_of(name, owner))
        for names, phase in ((steps.turn_away, "closed"), (steps.drain, "draining")):
            for name in names:
                hold = region.hold(name, "profile", phase=phase)
                region.hosts[name].holds[-1] = replace(hold, owner=owner, starts_at=region.now)
        for name in steps.switch:
            host = region.ownership[name]
            # A request may arrive late. What was agreed when it was sent holds for it.
            left = dict(region.machines[name].running()).keys() - region.unexcused_on(name)
            self._asked[name] = (*target, _needs_clearing(host), left)
            host.profile_version, host.ready = UNVERIFIED, host.user is None
        region.seen["host drained for a profile"] += len(steps.drain)

    def _is_unsettled(self, host):
        wanted = self.region.profile_of(host.keeper)
        return not host.ready or (host.profile, host.profile_version) != wanted

    def _candidate(self, name, pool):
        region = self.region
        host, view = region.ownership[name], region.hosts[name]
        own = region.hold_of(name, f"profile/{pool}")
        others = [hold.phase for hold in view.holds if hold is not own and hold.phase != "notice"]
        tenants = [p for _, p in region.placements_on(name) if p.tenant and p.shape]
        return profiles.Candidate(
            name,
            matches=(host.profile, host.profile_version) == region.profile_of(pool),
            needs_clearing=_needs_clearing(host),
            ready=host.ready,
            tenants=view.tenants,
            unused_since=None if host.user else host.idle_since,
            healthy=not view.silent,
            lost=view.lost,
            held_by_others=bool(others),
            handed_over="handed_over" in others,
            tearing_down=bool(region.leftovers_on(name)),
            failed=region.profile_of(pool)[0] == PROFILE and name in region.profile_failures,
            asked=name in self._asked,
            hold=own.phase if own else "",
            emptied=bool(own and own.drains) and all(own.id in p.cleared_for for p in tenants),
            held_since=own.starts_at if own else 0,
            keeps_down=bool(own) and any(own.id in p.cleared_for for p in tenants),
            passed_over=len(self._passed_over[name]),
            passed_over_at=max(self._passed_over[name], default=0),
            gone=host.keeper != pool,
        )

    def check_launch(self, machine, process):
        if process.spec.type == "system":
            return
        name, pool = machine.view.name, self.region.pool_of(process.spec)
        wanted = self.region.profile_of(pool)[0]
        assert self.applied[name] == wanted, (
            f"a task of {pool} started on {name} without its profile"
        )
        earlier, self.used_by[name] = self.used_by[name], pool
        is_handoff = earlier not in (None, pool) and "spot" in (earlier, pool)
        assert not is_handoff, f"{name} went from {earlier} to {pool} without being cleared"

    def check(self):
        for name, host in self.region.ownership.items():
            if host.ready and host.user:
                assert name not in self._asked, f"{name} takes tasks while it is being switched"

    def unfinished(self):
        return [
            f"{name} never gets the profile of {host.keeper}"
            for name, host in self.region.ownership.items()
            if self._is_unsettled(host) and not self.region.crowded(name)
        ]


def _needs_clearing(host):
    return host.user is not None and host.last_user not in (None, host.user)
