"""What a maintenance would do to a job, if its controller leaves the choices to the defaults."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from ...schemas.views.maintenance import JobEffect
from ..gate.state import JobState, name_tasks
from ..records import Task
from .model import Maintenance


def heaviest_waves(
    load: Mapping[str, float], domains: Mapping[str, str], max_parallel: int
) -> list[list[str]]:
    """For each fault domain, its `max_parallel` most loaded hosts. The heaviest group is first."""
    by_domain: dict[str, list[str]] = defaultdict(list)
    for host in sorted(load, key=lambda host: (-load[host], host)):
        by_domain[domains[host]].append(host)
    waves = [hosts[:max_parallel] for hosts in by_domain.values()]
    return sorted(waves, key=lambda wave: -sum(load[host] for host in wave))


def moves(state: JobState, task: Task, work: Maintenance) -> bool:
    if task.role != "regular" or state.spec.type != "service":
        return False
    return state.may_move(task) if work.destroys_state else not state.holds_volume(task)


def effect_on(
    state: JobState, domains: Mapping[str, str], work: Maintenance, no_room: str
) -> JobEffect:
    effect = JobEffect(job=state.job.name, no_room=no_room)
    for task in state.tasks.values():
        if task.host not in domains:
            continue
        if work.destroys_state and not task.home and not state.may_move(task):
            effect.cannot_move.append(task.index)
        elif moves(state, task, work):
            effect.move += 1
        elif task.role == "regular" and not task.outcome:
            left = work.impact == "network" and state.spec.type != "batch"
            effect.leave += left
            effect.stop_in_place += not left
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
