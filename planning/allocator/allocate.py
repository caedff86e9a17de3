"""Places a job's tasks as one batch: find candidates, shortlist them, then assign the tasks."""

import numpy as np

from .fleet import Fleet
from .model import Allocation, Demand
from .rules import OTHERS, Candidates, Rules
from .shortage import handle_shortage
from .shortlist import Shortlist
from .spread import Plan
from .tables import DOMAIN, Ints, noise, run_starts, sum_before

# Above this many hosts and cells, even one vectorised pass over all of them is too slow.
TRY_SOME_DOMAINS_ABOVE = 8192


def allocate(fleet: Fleet, demand: Demand) -> Allocation:
    """Chooses a host for every task that fits, and leaves the fleet unchanged."""
    if demand.count <= 0 or not len(fleet):
        return Allocation([])
    rules = Rules(fleet, demand)
    rows, cell_ids, outside = _candidates(rules)
    if len(rows) + len(cell_ids) > TRY_SOME_DOMAINS_ABOVE and (
        plan := _in_some_domains(rules, rows, cell_ids)
    ):
        return Allocation(plan.choices)
    hosts, cells = rules.hosts(rows), rules.cells(cell_ids)
    plan = _plan(rules, hosts, cells)
    if len(plan.choices) == demand.count:
        return Allocation(plan.choices)
    return handle_shortage(rules, plan, hosts, cells, outside)


def _plan(rules: Rules, hosts: Candidates, cells: Candidates) -> Plan:
    shortlist = Shortlist(rules, rules.passing(hosts), rules.passing(cells))
    plan = Plan(rules, shortlist.hosts())
    while shortlist.lengthen(plan):
        plan = Plan(rules, shortlist.hosts())
    return plan


def _in_some_domains(rules: Rules, rows: Ints, cells: Ints) -> Plan | None:
    """Plans within a sample of the power domains. Returns None if the others might do better."""
    fleet, demand = rules.fleet, rules.demand
    if "power_domain" not in demand.spread:
        return None
    zones = np.unique(rules.zone)
    per_zone = 3 * demand.count // (2 * len(zones)) + 4
    if 2 * per_zone * len(zones) > len(rules.area):
        return None
    tasks = rules.staying.within(rules.area)
    order = np.lexsort((noise(rules.area, fleet.seed + fleet.version), tasks, rules.zone))
    position = sum_before(np.ones_like(order), run_starts(rules.zone[order]))
    chosen = np.zeros(len(order), bool)
    chosen[order[position < per_zone]] = True
    plan = _plan(
        rules,
        rules.hosts(rows[chosen[fleet.traits[rows, DOMAIN]]]),
        rules.cells(cells[chosen[fleet.index.traits[cells, DOMAIN]]]),
    )
    used, domain = plan.placed > 0, plan.hosts.traits[:, DOMAIN]
    # The sample is enough if every zone still has an unused domain as empty as any outside the
    # sample, and every chosen host has the best rank.
    unused = plan.spare() & ~plan.needs_claim & ~np.isin(domain, domain[used])
    is_even = np.isin(zones, rules.zone[domain[unused]]).all()
    is_best = not (rules.rank(plan.hosts)[used] > 0).any()
    return plan if len(plan.choices) == demand.count and is_even and is_best else None


def _candidates(rules: Rules) -> tuple[Ints, Ints, str | None]:
    """The rows and cells to consider, and the rule (if any) that excludes all other hosts."""
    no_cells = np.zeros(0, np.intp)
    if rules.demand.only is not None:
        return np.unique(rules.fleet.find(rules.demand.only)), no_cells, None
    for label in rules.required:
        if label.rows is not None:
            return label.rows, no_cells, f"lack {label.text}"
    return *rules.fleet.index.lookup(rules.owners), OTHERS
