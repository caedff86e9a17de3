"""Why tasks did not fit, in a sentence."""

from .model import Allocation, Demand


def explain(allocation: Allocation, demand: Demand) -> str:
    placed = len(allocation.choices)
    if placed >= demand.count:
        return "every task fits"
    if short := allocation.hosts_over_quota:
        return f"the quota is short by {short} host{'' if short == 1 else 's'}"
    reasons = ", ".join(f"{hosts} {rule}" for rule, hosts in allocation.refusals.items())
    return f"no host fits: {reasons or 'there are no hosts'}"
