"""When not every task fits: tries to use the quota better, and counts why hosts do not fit."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from .model import Allocation
from .rules import FREE, OVER_QUOTA, RACK_IS_FULL, Candidates, Rules
from .spread import Plan
from .tables import RACK, Ints, Mask, Tally, noise, run_starts, sum_before

# In a large free pool, only this many hosts, from the cells with most room, are checked.
_ROOMIEST = 4096


def handle_shortage(
    rules: Rules, plan: Plan, hosts: Candidates, cells: Candidates, outside: str | None
) -> Allocation:
    """`hosts` and `cells` are all the candidates. `outside` is the rule that excludes the rest."""
    fleet, demand = rules.fleet, rules.demand
    refusals: Counter[str] = Counter()
    if len(cells.ids):
        lengths = fleet.index.length[cells.ids]
        passed = _count(refusals, rules.checks(cells), lengths)
        rows = _expand_cells(rules, cells.where(passed))
        rows = np.unique(np.concatenate([hosts.ids, plan.hosts.ids[plan.placed > 0], rows]))
        refusals[OVER_QUOTA] = int(lengths[passed].sum()) + len(hosts.ids) - len(rows)
        hosts = rules.hosts(rows)
    hosts = hosts.where(_count(refusals, rules.checks(hosts)))

    over_quota = 0
    if len(hosts.ids):
        if demand.claimable is not None:
            plan, over_quota = _spend_quota(rules, plan, hosts, max(demand.claimable, 0))
        if len(plan.choices) == demand.count:
            return Allocation(plan.choices)
        _count_full(refusals, rules, plan, hosts)
    if outside is not None:
        refusals[outside] += len(fleet) - refusals.total()
    counts = {rule: count for rule, count in refusals.most_common() if count > 0}
    if demand.gang:
        return Allocation([], counts, over_quota, gang_room=len(plan.choices))
    return Allocation(plan.choices, counts, over_quota)


def _count(
    refusals: Counter[str], checks: Iterable[tuple[str, Mask]], hosts: Ints | None = None
) -> Mask:
    """Counts each candidate under the first rule that it fails. Returns those that pass all."""
    passed: Mask | None = None
    for rule, passes in checks:
        failed = ~passes if passed is None else passed & ~passes
        refusals[rule] += int(np.count_nonzero(failed) if hosts is None else hosts[failed].sum())
        passed = passes if passed is None else passed & passes
    assert passed is not None
    return passed


def _count_full(refusals: Counter[str], rules: Rules, plan: Plan, hosts: Candidates) -> None:
    """For hosts that passed the checks, counts the rule that keeps out one more task."""
    placed = Tally(plan.hosts.ids, plan.placed).of(hosts.ids)
    in_rack = Tally(plan.hosts.traits[:, RACK], plan.placed).of(hosts.traits[:, RACK])
    checks = [(rule, limit > placed) for rule, limit in rules.limits(hosts)]
    checks.append((RACK_IS_FULL, rules.rack_capacity(hosts) > in_rack))
    refusals[OVER_QUOTA] += int(np.count_nonzero(_count(refusals, checks)))


def _expand_cells(rules: Rules, cells: Candidates) -> Ints:
    """Expands cells into hosts. Of the hosts that need a claim, it returns only a sample."""
    demand, index = rules.demand, rules.fleet.index
    counts = index.length[cells.ids].astype(np.int64)
    if demand.claimable is not None and demand.max_per_rack is None:
        claimed = (rules.ownership(cells) >= FREE).nonzero()[0]
        ruled_out = sum(map(len, (demand.staying, demand.leaving, *demand.refused.values())))
        budget = _ROOMIEST + demand.count + ruled_out
        claimed = claimed[np.argsort(-rules.capacity(cells)[claimed], kind="stable")]
        before = np.cumsum(counts[claimed]) - counts[claimed]
        counts[claimed] = np.clip(budget - before, 0, counts[claimed])
    some = counts > 0
    return index.sample(cells.ids[some], counts[some], noise(cells.ids[some], rules.fleet.seed))


def _spend_quota(rules: Rules, plan: Plan, hosts: Candidates, quota: int) -> tuple[Plan, int]:
    """Returns the plan or a better one on larger hosts, and how many hosts the quota lacks."""
    capacity, needs_claim = rules.capacity(hosts), rules.ownership(hosts) >= FREE
    # Of equal hosts, keep those that the plan chose for their spread and rank.
    unused = ~np.isin(hosts.ids, plan.hosts.ids[plan.placed > 0])
    tie_break = noise(hosts.ids, rules.fleet.seed)
    order = np.lexsort((tie_break, rules.rank(hosts), unused, -capacity, needs_claim))
    gain = capacity[order]
    if rules.demand.max_per_rack is not None:
        # Within a rack, each host adds what the better ones before it leave of the rack's limit.
        by_rack = np.argsort(hosts.traits[order, RACK], kind="stable")
        rows = order[by_rack]
        before = sum_before(capacity[rows], run_starts(hosts.traits[rows, RACK]))
        gain[by_rack] = np.clip(rules.rack_capacity(hosts)[rows] - before, 0, capacity[rows])
    claimed = needs_claim[order]
    best_first = np.argsort(-gain[claimed], kind="stable")
    # How many tasks fit with no claim, one, two and so on.
    fitting = np.cumsum(np.append(gain[~claimed].sum(), gain[claimed][best_first]))
    most = min(int(fitting[-1]), rules.demand.count)
    needed = int(fitting.searchsorted(most))
    if min(fitting[min(quota, needed)], most) > len(plan.choices):
        allowed = ~needs_claim
        allowed[order[claimed][best_first[:quota]]] = True
        plan = Plan(rules, hosts.where(allowed))
    return plan, max(needed - quota, 0)
