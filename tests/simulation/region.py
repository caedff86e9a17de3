"""A world whose hosts change hands by the product's own rules of ownership."""

from collections import Counter
from dataclasses import replace

from opentwine.store.pooling.ownership import Owners, Ownership
from support.world import Books, World

PROFILE = "tuned"


class Region(World):
    def __init__(self, seed):
        super().__init__(hosts=7, seed=seed)
        self.entitle("small", quota={"hosts": 3}, profile=PROFILE, lend={"recall_deadline": "8s"})
        self.entitle("guest", share="default", quota={"cpu": 12})
        self.entitle("spot", quota={"hosts": 5}, opportunistic=True)
        self.ownership = {
            name: Ownership(name, "real", None, None, False, None, 0, True, None, None, 0)
            for name in self.hosts
        }
        self.profile_version = 1
        self.profile_failures = set()
        # What has happened, so that a test can tell a run that proved nothing.
        self.seen = Counter()
        self.on_shortage = lambda books, demand, allocation: None
        self.on_launch = lambda machine, process: None

    def books(self):
        return PooledBooks(self)

    def pool_of(self, spec):
        return self.entitlements[spec.entitlement].share or spec.entitlement

    def profile_of(self, pool):
        has_one = pool in self.entitlements and self.entitlements[pool].profile
        return (PROFILE, self.profile_version) if has_one else (None, 0)

    def hold_of(self, host, owner):
        return next((hold for hold in self.hosts[host].holds if hold.owner == owner), None)

    def leftovers_on(self, host):
        jobs = self.jobs.values()
        return [each for job in jobs for each in job.state.leftovers if each.host == host]

    def unexcused_on(self, host):
        """The slots that run there, but for those which the gate has agreed to leave running."""
        left = {
            (name, op.index)
            for name, job in self.jobs.items()
            for op in job.state.operations.values()
            if op.state == "left"
        }
        return [slot for slot, _ in self.machines[host].running() if slot not in left]

    def crowded(self, host):
        """More of a job's tasks must stay there, or chose to, than it may have down at once."""

        def stays(state, task):
            return not state.may_move(task) or bool({*task.choices.values()} - {"move"})

        return any(
            sum(task.host == host and stays(job.state, task) for task in job.state.regular())
            > job.state.max_unavailable
            for job in self.jobs.values()
        )

    def _refresh(self, name, host):
        had_tenants, ownership = host.tenants, self.ownership[name]
        super()._refresh(name, host)
        if had_tenants and not host.tenants:
            self.books().owners.release(ownership)
        host.user, host.ready = ownership.user, ownership.ready

    def _launch(self, machine, slot, process):
        self.on_launch(machine, process)
        super()._launch(machine, slot, process)


class PooledBooks(Books):
    def __init__(self, region):
        super().__init__(region)
        self.owners = Owners(_Transaction(region), self.entitlement)
        owned = region.ownership.values()
        for name, account in self.entitlements.items():
            account.hosts_used = sum(name in (each.owner, each.lent_to) for each in owned)
        for name, host in self.hosts.items():
            host.ownership = region.ownership[name]

    def fleet_host(self, name):
        host = self.world.ownership[name]
        lender = host.owner if host.offered and not host.lent_to else None
        return replace(
            super().fleet_host(name), user=host.user, lender=lender, profile=host.profile
        )

    def propose(self, demand, *, is_new_work):
        region, refused = self.world, dict(demand.refused)
        if demand.opportunistic:
            refused["recalled a moment ago"] = [
                name for name, host in region.ownership.items() if host.kept_until > region.now
            ]
        if demand.profile and demand.only is None:
            refused["its profile failed"] = sorted(region.profile_failures)
        demand = replace(demand, refused=refused)
        allocation = super().propose(demand, is_new_work=is_new_work)
        if len(allocation.choices) < demand.count:
            region.on_shortage(self, demand, allocation)
        return allocation


class _Transaction:
    """As much of one as `Owners` needs. Every planner looks at every step, so none needs waking."""

    def __init__(self, region):
        self._region, self.now = region, region.now

    def wake(self, kind, key):
        pass

    def record(self, kind, message, **about):
        self._region.seen[kind] += 1

    def tuples(self, query, name):
        """The pool's profile, and whether it borrows."""
        return [(*self._region.profile_of(name), self._region.entitlements[name].opportunistic)]
