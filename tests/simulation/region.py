"""A world whose hosts change hands by the product's own rules of ownership."""

from collections import Counter
from dataclasses import replace

from opentwine.planning import drains, profiles
from opentwine.planning.ownership import PoolProfile
from opentwine.planning.placement import LentHost
from support.world import MemoryPlacer, World

PROFILE = "tuned"


class Region(World):
    def __init__(self, seed):
        super().__init__(hosts=7, seed=seed)
        self.entitle("small", quota={"hosts": 3}, profile=PROFILE, lend={"recall_deadline": "8s"})
        self.entitle("guest", share="default", quota={"cpu": 12})
        self.entitle("spot", quota={"hosts": 5}, opportunistic=True)
        self.profile_version = 1
        self.profile_failures, self.halted = {}, False
        # Each host's open loan.
        self.loans = {}
        # What has happened, so that a test can tell a run that proved nothing.
        self.seen = Counter()
        # When the stop of each healthy task was approved, unless it may not wait for clients.
        self.unlisted = {}
        self.on_recall = lambda placer, loans, how: None
        self.on_launch = lambda machine, process: None

    def placer(self):
        return PooledPlacer(self)

    def pool_of(self, spec):
        return self.entitlements[spec.entitlement].share or spec.entitlement

    def profile_of(self, pool):
        spec = self.entitlements.get(pool)
        if spec and spec.profile:
            return PoolProfile(PROFILE, self.profile_version)
        return PoolProfile(borrows=bool(spec and spec.opportunistic))

    def failures_of(self, profile):
        hosts = self.profile_failures if profile else {}
        return profiles.Failures(hosts, profiles.why_halted(profile, hosts, self.halted))

    def cleanups_on(self, host):
        jobs = self.jobs.values()
        return [each for job in jobs for each in job.state.cleanups if each.host == host]

    def unexcused_on(self, host):
        """The slots that run there, but for those which the gate has agreed to leave running."""
        left = {
            (name, op.index)
            for name, job in self.jobs.items()
            for op in job.state.operations.values()
            if op.state == "left"
        }
        return [slot for slot, _ in self.machines[host].running() if slot not in left]

    def cannot_be_emptied(self, host, request):
        """What the rule for drains would say once every rest is over."""
        return drains.why_not_begin(
            host, replace(request, retry_at=0), self.states_on(host), self.now
        )

    def _launch(self, machine, slot, process):
        self.on_launch(machine, process)
        super()._launch(machine, slot, process)


class PooledPlacer(MemoryPlacer):
    def profile_of(self, pool):
        return self.world.profile_of(pool)

    def failures_of(self, profile):
        return self.world.failures_of(profile)

    def not_set_up(self, pool):
        target, hosts = self.profile_of(pool), self.hosts.items()
        idle = [n for n, host in hosts if not (host.account.tenants and host.ownership.ready)]
        return [name for name in idle if not self.hosts[name].ownership.has(target)]

    def lent_hosts(self, demand):
        return [
            LentHost(loan, owner)
            for name, loan in self.world.loans.items()
            if self.hosts[name].closed in ("", "recalled")
            if (owner := self.hosts[name].ownership.owner) == demand.pool
            or (owner is None and not loan.recalled_at and demand.claimable != 0)
        ]

    def unused_hosts(self, pool):
        return [
            name
            for name, host in self.hosts.items()
            if host.ownership.owner == pool and host.closed != "recalled"
            if host.ownership.lent_to or not host.account.tenants
        ]

    def recall(self, wanted, how):
        self.world.on_recall(self, wanted, how)
