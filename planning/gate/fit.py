"""Whether a task may stay on its host, which may have changed since the task was placed there."""

from collections import Counter

from ...schemas.job import JobSpec
from ..records import Host, Task
from .state import JobState


def why_unsuited(host: Host, spec: JobSpec) -> str:
    """Which of the spec's hard rules the host breaks. Empty if it breaks none."""
    if spec.driver not in host.drivers:
        return f"lacks the {spec.driver} driver"
    if spec.placement.require and (lacking := host.lacks(spec.placement.require)):
        return f"lacks {lacking[0]}"
    models = spec.resources.gpu_models if spec.resources.gpu else ()
    if models and host.gpu_model not in models:
        return f"lacks a GPU of model {' or '.join(models)}"
    return ""


def why_unfit(state: JobState, task: Task) -> str:
    """Why the task has to leave its host. Empty if it may stay."""
    host = state.host_of(task)
    if host is None:
        return ""
    why = _broken_rule(state, task, host) or _lack_of_room(state, task, host)
    return why and f"{host.name} {why}"


def has_lost_a_gpu(state: JobState, task: Task) -> bool:
    """Its attempt was given a GPU that the host no longer has."""
    held, host = state.attempts.get(task.index) or state.placement_of(task), state.host_of(task)
    return bool(held and held.gpus and host and max(held.gpus) >= host.gpus)


def over_the_limits(state: JobState, tasks: list[Task]) -> set[int]:
    """Those that exceed the job's `max_per_host` or `max_per_rack`. Low indexes stay."""
    rules, found = state.spec.placement, set()
    per_host: Counter[str] = Counter()
    per_rack: Counter[tuple[str, str, str]] = Counter()
    for task in sorted(tasks, key=lambda task: task.index):
        host = state.host_of(task)
        assert host is not None
        rack = (host.datacenter, host.power_domain, host.rack)
        if (rules.max_per_host and per_host[host.name] >= rules.max_per_host) or (
            rules.max_per_rack and host.rack and per_rack[rack] >= rules.max_per_rack
        ):
            found.add(task.index)
        else:
            per_host[host.name] += 1
            per_rack[rack] += 1
    return found


def staying_tasks(state: JobState) -> list[Task]:
    """The job's tasks that have a host and are not being stopped."""
    stopping = {op.index for op in state.operations.values() if op.state == "stopping"}
    return [task for task in state.regular() if task.host and task.index not in stopping]


def _broken_rule(state: JobState, task: Task, host: Host) -> str:
    spec, rollout = state.spec_of(task), state.rollout
    if why := why_unsuited(host, spec):
        # If another revision in use allows the host, the rules have changed and the host has not.
        # Moving the task is then left to the rollout, which may be paused or at its canary.
        others = (
            state.job.revision,
            state.job.stable_revision,
            rollout and rollout.fallback_revision,
        )
        if all(why_unsuited(host, state.revisions[number].spec) for number in others if number):
            return why
    # A change to an entitlement's `require` moves no task, so only a host's own change counts.
    for key, value in state.required.get(spec.entitlement, {}).items() if host.lost_labels else ():
        if f"{key}={value}" in host.lost_labels and key not in spec.placement.require:
            return f"lacks {key}={value}"
    return ""


def _lack_of_room(state: JobState, task: Task, host: Host) -> str:
    placement = state.placement_of(task)
    if placement and not placement.shape:
        # It holds only a volume, and would book the rest when it starts again.
        spec = state.spec_of(task)
        is_small = (
            spec.cpu_milli > host.cpu or spec.memory > host.memory or spec.resources.gpu > host.gpus
        )
        return "is too small for it" if is_small else ""
    if has_lost_a_gpu(state, task):
        return "no longer has its GPU"
    return host.over_committed if (state.job.name, task.index) in host.excess else ""
