"""Why tasks did not fit, in a sentence."""

from .model import Allocation, Demand

_SINGULAR = {"are": "is", "lack": "lacks", "belong": "belongs"}


def explain(allocation: Allocation, demand: Demand) -> str:
    """Such as "no host fits: 4 lack memory, 1 is in maintenance"."""
    if len(allocation.choices) >= demand.count:
        return "every task fits"
    if allocation.note:
        return allocation.note
    if short := allocation.hosts_over_quota:
        return f"the quota is short by {short} host{'' if short == 1 else 's'}"
    reasons = ", ".join(_clause(rule, hosts, demand) for rule, hosts in allocation.refusals.items())
    if allocation.gang_room:
        room = f"{allocation.gang_room} of the gang's {demand.count} tasks"
        return f"there is room for only {room}: {reasons}"
    if not reasons:
        reasons = "there are no hosts" if demand.only is None else "none that it may use is known"
    return f"no host fits: {reasons}"


def _clause(rule: str, hosts: int, demand: Demand) -> str:
    if rule in demand.refused:
        rule = f"are ruled out ({rule})"
    verb, _, rest = rule.partition(" ")
    return f"{hosts} {_SINGULAR.get(verb, verb) if hosts == 1 else verb} {rest}"
