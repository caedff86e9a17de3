"""Offers and recalls, as the lending planner decides them."""

from collections import Counter
from dataclasses import replace

from opentwine.planning import lending

RECALL_SECONDS, OWNERS_TURN = 8, 4
# A task is told to stop, exits, and is seen to have exited.
_STEPS_TO_STOP = 3


class Loans:
    def __init__(self, region):
        self.region = region
        self.recalls = {}
        self._steps_overdue = Counter()
        region.on_shortage = self.recall_for

    def recall(self, name):
        region = self.region
        if region.ownership[name].lent_to and name not in self.recalls:
            region.ownership[name].offered = False
            deadline = region.now + RECALL_SECONDS
            self.recalls[name] = region.hold(name, "recall", impact="full_state", deadline=deadline)

    def recall_all(self, _):
        for name in self.region.hosts:
            self.recall(name)

    def change_terms(self, _):
        region = self.region
        lend = region.random.choice([None, {}, {}, {"keep_hosts": 1}])
        region.entitle(**region.entitlements["small"].document() | {"lend": lend})
        return lend

    def recall_for(self, books, demand, allocation):
        if demand.opportunistic or demand.only is not None:
            return
        lent = {"coming": [], "own": [], "free": []}
        for name, host in self.region.ownership.items():
            empty = replace(books.fleet_host(name), cpu_used=0, memory_used=0, closed="")
            if host.owner == demand.pool and name in self.recalls:
                lent["coming"].append(empty)
            elif (
                host.lent_to and host.owner in (None, demand.pool) and not books.hosts[name].closed
            ):
                lent["own" if host.owner else "free"].append(empty)
        claims = {c.host for c in allocation.choices if not self.region.ownership[c.host].owner}
        rest = replace(
            demand,
            count=demand.count - len(allocation.choices),
            claimable=demand.claimable and max(0, demand.claimable - len(claims)),
        )
        for name in sorted(lending.choose_recalls(rest, **lent)):
            if self.region.ownership[name].owner is None:
                books.owners.claim(self.region.ownership[name], demand.pool)
            self.region.seen["recall for a waiting task"] += name not in self.recalls
            self.recall(name)

    def step(self):
        region = self.region
        for name, hold in list(self.recalls.items()):
            littered = region.leftovers_on(name) and not region.hosts[name].silent
            if not region.ownership[name].lent_to and not littered:
                region.end_hold(name, hold)
                region.ownership[name].kept_until = region.now + OWNERS_TURN
                region.seen["recall completed"] += 1
                del self.recalls[name]
        for pool in ("default", "small"):
            self._offer(pool)

    def _offer(self, pool):
        region, lend = self.region, self.region.entitlements[pool].lend
        idle = []
        for name, host in region.ownership.items():
            view = region.hosts[name]
            if host.owner == pool and host.lent_to and not lending.is_lending(lend, region.now):
                self.recall(name)
            elif host.owner == pool and not view.tenants and name not in self.recalls:
                useless = view.lost or name in region.profile_failures
                idle.append(lending.Idle(name, host.offered, host.kept_until, useless))
        offers = lending.plan_offers(idle, lend, starved=False, now=region.now)
        for name in offers.give_up:
            region.books().owners.disown(region.ownership[name])
        for name in (*offers.withdraw, *offers.offer):
            region.books().owners.set_offered(region.ownership[name], name in offers.offer)
        region.seen["host offered"] += len(offers.offer)

    def check(self):
        region = self.region
        for name, hold in self.recalls.items():
            machine = region.machines[name]
            late = machine.reachable and region.now > hold.deadline
            self._steps_overdue[hold.id] = self._steps_overdue[hold.id] + 1 if late else 0
            if self._steps_overdue[hold.id] > _STEPS_TO_STOP:
                stayed = [slot for slot, p in machine.running() if p.spec.entitlement == "spot"]
                assert not stayed, f"{stayed} outstayed the recall of {name}"

    def unfinished(self):
        return [f"{name} never comes back from its loan" for name in self.recalls]
