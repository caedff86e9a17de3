"""Places a job's tasks as one batch: find candidates, shortlist them, deal the tasks out."""

import numpy as np

from .fleet import Fleet
from .model import Allocation, Demand
from .rules import OTHERS, Rules
from .shortage import settle
from .shortlist import Shortlist
from .spread import Plan
from .tables import Ints


def allocate(fleet: Fleet, demand: Demand) -> Allocation:
    """Chooses a host for every task that fits, and leaves the fleet unchanged."""
    if demand.count <= 0 or not len(fleet):
        return Allocation([])
    rules = Rules(fleet, demand)
    rows, cell_ids, outside = _candidates(rules)
    hosts, cells = rules.hosts(rows), rules.cells(cell_ids)
    shortlist = Shortlist(rules, rules.passing(hosts), rules.passing(cells))
    plan = Plan(rules, shortlist.hosts())
    while shortlist.lengthen(plan):
        plan = Plan(rules, shortlist.hosts())
    if len(plan.choices) == demand.count:
        return Allocation(plan.choices)
    return settle(rules, plan, hosts, cells, outside)


def _candidates(rules: Rules) -> tuple[Ints, Ints, str | None]:
    """The rows and cells to consider, and the rule, if any, that refuses every other host."""
    no_cells = np.zeros(0, np.intp)
    if rules.demand.only is not None:
        return np.unique(rules.fleet.find(rules.demand.only)), no_cells, None
    for label in rules.required:
        if label.rows is not None:
            return label.rows, no_cells, f"lack {label.text}"
    return *rules.fleet.index.lookup(rules.owners), OTHERS
