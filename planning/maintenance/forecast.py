"""What a maintenance would do to a job. The gate's own rules say what each task needs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ...schemas.views.maintenance import JobEffect
from .. import drains
from ..gate.needs import Intent, Needs
from ..gate.state import JobState, name_tasks
from .model import Maintenance, MaintenanceState


def heaviest_waves(
    load: Mapping[str, float], domains: Mapping[str, str], max_parallel: int
) -> list[list[str]]:
    """For each fault domain, its `max_parallel` most loaded hosts. The heaviest group is first."""
    by_domain: dict[str, list[str]] = defaultdict(list)
    for host in sorted(load, key=lambda host: (-load[host], host)):
        by_domain[domains[host]].append(host)
    waves = [hosts[:max_parallel] for hosts in by_domain.values()]
    return sorted(waves, key=lambda wave: -sum(load[host] for host in wave))


def needs_of(state: JobState, hosts: Collection[str], work: Maintenance) -> dict[int, Intent]:
    """What the gate would do with each task on these hosts once their drains have begun."""
    state, whole = state.draft(), MaintenanceState(state.now, 0, work)
    state.hosts = state.hosts | {
        name: replace(
            host, drains=[replace(whole.request_for(name), phase="draining", stops_allowed=True)]
        )
        for name, host in state.hosts.items()
        if name in hosts
    }
    needs = Needs(state)
    found = {task.index: needs.of(task) for task in state.regular() if task.host in hosts}
    return {index: need for index, need in found.items() if need}


def moves(need: Intent) -> bool:
    return need.kind == "move" and not need.blocked


def effect_on(
    state: JobState, domains: Mapping[str, str], work: Maintenance, no_room: str
) -> JobEffect:
    effect = JobEffect(job=state.job.name, no_room=no_room)
    for need in needs_of(state, domains, work).values():
        effect.move += moves(need)
        effect.leave += need.leave
        effect.stop_in_place += need.kind == "stop" and not need.leave
    if work.destroys_state:
        here = (each for each in state.placements.values() if each.host in domains)
        effect.cannot_move = sorted(p.index for p in here if drains.why_volume_stays(state, p))
    if work.deadline is not None and state.spec.type == "service":
        effect.at_risk = _risk(state, effect, domains, work)
    return effect


def _risk(state: JobState, effect: JobEffect, domains: Mapping[str, str], work: Maintenance) -> str:
    if effect.cannot_move:
        return f"{name_tasks(effect.cannot_move)} would be stopped, with nowhere to start again"
    if effect.no_room and work.destroys_state:
        return "tasks for which there is no room would be stopped"
    here = Counter(task.host for task in state.regular() if task.host and task.host in domains)
    waves = heaviest_waves(here, domains, work.spec["max_parallel"])
    at_once = sum(here[host] for host in waves[0]) if waves else 0
    down = sum(state.tasks[index].host not in domains for index in state.down())
    if at_once and at_once + down > state.max_unavailable:
        already = f", {down} of them down already" if down else ""
        return (
            f"{at_once + down} task(s) could be down at once{already}, and its max_unavailable is "
            f"{state.max_unavailable}"
        )
    return "its controller could be overruled" if at_once and state.spec.controller else ""


def describe(effects: Iterable[JobEffect], work: Maintenance) -> list[str]:
    lines = []
    for each in effects:
        counts = (
            (each.move, "move"),
            (each.stop_in_place, "stop in place"),
            (each.leave, "are left running"),
            (len(each.cannot_move), "cannot move"),
        )
        parts = ", ".join(f"{count} {what}" for count, what in counts if count)
        lines.append(f"job {each.job}: of its tasks, {parts or 'none is disturbed'}")
        if each.cannot_move:
            lines.append(
                f"  the volumes of {name_tasks(each.cannot_move)} are not movable, and block it "
                f"until `tw job replace {each.job} --task {each.cannot_move[0]} --discard-volume`"
            )
        if each.no_room:
            then = "their hosts wait" if work.destroys_state else "they stop in place instead"
            lines.append(f"  some have nowhere to go, so {then}: {each.no_room}")
        if each.at_risk:
            lines.append(f"  the deadline could break it: {each.at_risk}")
    return lines
