"""Offers and recalls, in the order of `OfferHosts` and `ElasticHandoff`."""

from collections import Counter
from dataclasses import replace

from opentwine.planning import lending

OWNERS_TURN = 4
RECALL = lending.Recall("a test asks for it", within=8)
# A task is told to stop, exits, and is seen to have exited.
_STEPS_TO_STOP = 3


class Loans:
    def __init__(self, region):
        self.region = region
        self._steps_overdue = Counter()
        region.on_recall = self._recall_for_a_task

    def _request(self, name):
        return next(
            (d for d in self.region.hosts[name].drains if d.workflow and d.cause == "recall"), None
        )

    def _recall(self, placer, loan, how):
        region, name = self.region, loan.host
        if not loan.ended_at and region.ownership[name].lent_to:
            plan = lending.plan_recall(
                placer,
                [loan],
                replace(how, within=8),
                requests={name: request} if (request := self._request(name)) else {},
                batches=(),
                new_key=min,
            )
            region.loans |= plan.loans
            for owner, requests in plan.requests.items():
                region.put_drain(name, owner, requests[name])

    def _recall_for_a_task(self, placer, loans, how):
        for loan in loans:
            self.region.seen["recall for a waiting task"] += not loan.recalled_at
            self._recall(placer, loan, how)

    def recall_all(self, _):
        for loan in list(self.region.loans.values()):
            self._recall(self.region.placer(), loan, RECALL)

    def change_terms(self, _):
        region = self.region
        lend = region.random.choice([None, {}, {}, {"keep_hosts": 1}])
        region.entitle(**region.entitlements["small"].document() | {"lend": lend})
        return lend

    def step(self):
        region = self.region
        for name, host in region.ownership.items():
            loan = region.loans.get(name)
            if host.lent_to and loan is None:
                region.loans[name] = lending.Loan(0, name, host.lent_to)
                region.seen["host lent"] += 1
            elif loan and not host.lent_to and not loan.recalled_at:
                del region.loans[name]
            elif loan:
                self._follow(replace(loan, ended_at=None if host.lent_to else region.now))
        for pool in ("default", "small"):
            self._offer(pool)

    def _follow(self, loan):
        region, name = self.region, loan.host
        request, owner = self._request(name), region.entitlements.get(region.ownership[name].owner)
        region.loans[name] = loan
        if not loan.recalled_at:
            if how := lending.recall_for_window(owner, region.now):
                self._recall(region.placer(), loan, how)
        elif request.phase == "closed":
            region.put_drain(name, request.owner, replace(request, phase="draining"))
        elif lending.has_left(loan, region.hosts[name], cleaning_up=bool(region.cleanups_on(name))):
            lending.keep_for_owner(region.placer(), region.loans.pop(name), OWNERS_TURN)
            region.put_drain(name, request.owner, None)
            region.seen["recall completed"] += 1

    def _offer(self, pool):
        region = self.region
        failed = region.failures_of(region.profile_of(pool).profile).hosts
        idle = [
            lending.Idle(
                name, host.offered, host.kept_until, region.hosts[name].lost or name in failed
            )
            for name, host in region.ownership.items()
            if host.owner == pool and not region.hosts[name].tenants and name not in region.loans
        ]
        if idle:
            offers = lending.plan_offers(
                idle, region.entitlements[pool].lend, starved=False, now=region.now
            )
            lending.apply_offers(region.placer(), offers)
            region.seen["host offered"] += len(offers.offer)

    def check(self):
        region = self.region
        for name in region.loans:
            if request := self._request(name):
                machine = region.machines[name]
                late = machine.reachable and request.is_active and region.now > request.deadline
                self._steps_overdue[request.id] = self._steps_overdue[request.id] + 1 if late else 0
                if self._steps_overdue[request.id] > _STEPS_TO_STOP:
                    stayed = [slot for slot, p in machine.running() if p.spec.entitlement == "spot"]
                    assert not stayed, f"{stayed} outstayed the recall of {name}"

    def unfinished(self):
        return [
            f"{n} never comes back" for n, loan in self.region.loans.items() if loan.recalled_at
        ]
