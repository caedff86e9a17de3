"""What is recorded of a host, from what its operator imports and what its agent reports.

The agent measures the address and the hardware, so there its report wins. The operator assigns the
place, the type, the power draw and the labels, so there an import wins. An assigned fact that only
the agent has reported lasts for as long as the agent reports it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..schemas.inventory import HostFacts
from ..schemas.units import format_bytes
from .records import Event

MEASURED = ("address", "cpu", "memory", "disk", "gpus", "gpu_model", "drivers")
ASSIGNED = ("region", "datacenter", "power_domain", "rack", "type", "idle_watts", "peak_watts")
# Each label is a fact of its own, whose name has this prefix.
LABEL = "label "
_MATCHABLE = ("datacenter", "power_domain", "rack", "type")

# By name. A fact that is unknown is left out.
Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    """A host's entry in the inventory."""

    name: str
    facts: Facts
    has_agent: bool = False
    # The names of the assigned facts that the operator has set. Without an agent, that is all.
    imported: list[str] = field(default_factory=list)
    # The assigned facts that the agent last reported.
    reported: Facts = field(default_factory=dict)
    # What it once matched and no longer does, as `KEY=VALUE`.
    lost_labels: list[str] = field(default_factory=list)


def facts_of(given: HostFacts) -> dict[str, Any]:
    facts = {name: getattr(given, name, None) for name in MEASURED + ASSIGNED}
    facts |= {"cpu": given.cpu_milli} | {LABEL + key: text for key, text in given.labels.items()}
    return {name: value for name, value in facts.items() if value is not None}


def after_import(before: Entry, given: Facts, *, forget_the_rest: bool = False) -> Entry:
    """With `forget_the_rest`, what earlier imports assigned and this one does not is dropped."""
    measured, assigned = _split(given)
    kept = {} if forget_the_rest else _imported(before)
    # Every host has a region, whether or not anyone names it.
    stays = (*MEASURED, "region") if forget_the_rest else before.facts
    known = {name: value for name, value in before.facts.items() if name in stays}
    facts = {**before.reported, **known, **assigned, **({} if before.has_agent else measured)}
    imported = sorted(kept | assigned) if before.has_agent else []
    return _with_facts(replace(before, imported=imported), facts)


def after_enrolment(before: Entry, given: Facts) -> Entry:
    measured, reported = _split(given)
    imported = _imported(before)
    facts = {name: value for name, value in before.facts.items() if name not in before.reported}
    facts |= measured | reported | imported
    if not facts.get("gpus"):
        facts.pop("gpu_model", None)
    after = replace(before, has_agent=True, imported=sorted(imported), reported=reported)
    return _with_facts(after, facts)


def for_new_machine(retired: Entry) -> Entry:
    """Retirement has emptied `imported`, so whatever is in it was meant for the new machine."""
    return after_import(replace(retired, reported={}), _imported(retired), forget_the_rest=True)


def conflicts(facts: Facts, reported: Facts) -> list[str]:
    """A sentence for each fact on which the agent is overruled."""
    return [
        f"its agent reports {name} {_shown(name, value)}, but it was imported with "
        f"{_shown(name, facts.get(name))}"
        for name, value in sorted(reported.items())
        if facts.get(name) != value
    ]


def events(before: Entry, after: Entry, author: str) -> list[Event]:
    """One for each fact that has changed, and for each new conflict."""
    found, host = [], after.name
    for name in sorted({*before.facts, *after.facts}):
        old, new = before.facts.get(name), after.facts.get(name)
        # What an agent adds when it first enrols is no change.
        if (old or None) != (new or None) and (old or before.has_agent == after.has_agent):
            message = f"{host}: {name} changed from {_shown(name, old)} to {_shown(name, new)}"
            data = {"fact": name, "before": old, "after": new}
            found.append(Event("host.changed", message, author, host=host, data=data))
    known = conflicts(before.facts, before.reported)
    return found + [
        Event("host.conflict", f"{host}: {each}; the import wins", author, host=host)
        for each in conflicts(after.facts, after.reported)
        if each not in known
    ]


def _split(facts: Facts) -> tuple[dict[str, Any], dict[str, Any]]:
    measured = {name: value for name, value in facts.items() if name in MEASURED}
    return measured, {name: value for name, value in facts.items() if name not in MEASURED}


def _imported(entry: Entry) -> dict[str, Any]:
    assigned = _split(entry.facts)[1]
    return {n: v for n, v in assigned.items() if n in entry.imported or not entry.has_agent}


def _with_facts(entry: Entry, facts: Facts) -> Entry:
    lost = ({*entry.lost_labels} | _matched(entry.facts)) - _matched(facts)
    return replace(entry, facts=facts, lost_labels=sorted(lost))


def _matched(facts: Facts) -> set[str]:
    return {
        f"{name.removeprefix(LABEL)}={value}"
        for name, value in facts.items()
        if name in _MATCHABLE or name.startswith(LABEL)
    }


def _shown(name: str, value: Any) -> str:
    if not value:
        return "none"
    if name == "cpu":
        return f"{value / 1000:g} cores"
    if name in ("memory", "disk"):
        return format_bytes(value)
    return " and ".join(value) if name == "drivers" else str(value)
