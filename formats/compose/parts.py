"""Init steps from `pre_start`, and sidecars from services that use another service's network."""

from typing import Any

from ...schemas.errors import BadInput
from ...schemas.job_order import find_cycle
from ..documents import parse_job
from .job import Job
from .network import network_owner
from .nodes import Node
from .process import add_command, add_environment, words_of

_Fields = dict[str, Any]

_OF_A_PART = ("image", "command", "args", "user", "workdir", "env")
# The containers of a task have these in common.
_SHARED = ("labels", "ports", "secrets", "volumes", "scratch", "files")
# A sidecar cannot have its own, and cannot do without them.
_MUST_MATCH = {"type": "type", "count": "number of replicas", "capabilities": "capabilities"}
_ONLY_OF_A_JOB = ("health", "hostname", "aliases", "logs", "update", "placement", "retries")


def add_init_steps(job: Job) -> None:
    listed = job.service["pre_start"]
    steps = [_init_step(job, node, number) for number, node in enumerate(listed.items(), 1)]
    if steps:
        job.set(("init",), steps, listed)


def _init_step(job: Job, node: Node, number: int) -> _Fields:
    step = Job(job.project, job.service_name, node)
    # In Compose a step has these from its service, even if it has another image.
    step.fields = {key: job.fields[key] for key in ("user", "workdir") if key in job.fields}
    if any(words_of(job.service["entrypoint"], job.notes)):
        step.fields["command"] = job.fields["command"]
    step.copy(("image",), node["image"])
    step.copy(("user",), node["user"])
    step.copy(("workdir",), node["working_dir"])
    add_command(step)
    add_environment(step)
    if not node["per_replica"].flag() and job.fields.get("count", 1) > 1:
        job.notes.add(node, "runs in every task: to run it once, make it a batch job, with after")
    fields = {key: step.fields[key] for key in _OF_A_PART if step.fields.get(key)}
    if not fields.keys() & {"image", "command", "args"}:
        fields["image"] = job.fields["image"]
    return {"name": f"step-{number}"} | fields


def add_sidecars(jobs: list[Job]) -> None:
    """Makes each service with `network_mode: service:NAME` a sidecar of NAME, if it can be one."""
    for job, owner in [(job, network_owner(job)) for job in jobs]:
        _fold(job, owner)


def _fold(job: Job, owner: Job) -> None:
    node, jobs = job.service["network_mode"], job.project.jobs
    kind, _, name = node.text().partition(":")
    if kind not in ("service", "container"):
        return
    try:
        if owner is job or owner.runs_in is not owner:
            raise BadInput(f"{name} is not imported as a job")
        own = job.finish()
        merged = _with_sidecar(owner.finish(), own)
        orders = _orders_after_folding(job, owner)
    except BadInput as obstacle:
        advice = f"it has a network of its own, so reach {name} by name and not at localhost"
        job.notes.drop(node, f"it cannot be a sidecar, because {obstacle}; {advice}")
        return
    owner.fields, job.runs_in = merged, owner
    del jobs[job.service_name]
    for each in jobs.values():
        each.fields.pop("after", None)
        if orders[each.name]:
            each.set(("after",), orders[each.name], each.service["depends_on"])
    job.notes.add(
        node,
        f"becomes a sidecar of job {owner.name}: it starts first, also gets that job's env and "
        "capabilities, and shares its files, secrets and volumes",
    )
    if lost := [key for key in _ONLY_OF_A_JOB if key in own and own[key] != merged.get(key)]:
        advice = f"set them for job {owner.name} if they suit both"
        job.notes.add(job.service, f"as a sidecar it has no {', '.join(lost)} of its own: {advice}")


def _with_sidecar(owner: _Fields, own: _Fields) -> _Fields:
    """Raises BadInput, with the reason, if the two cannot be one job."""
    for key, words in _MUST_MATCH.items():
        if key in own and own[key] != owner.get(key):
            raise BadInput(f"the two differ in their {words}")
    if "init" in own or "sidecars" in own or "gpu" in own["resources"]:
        raise BadInput("it has init steps, sidecars or GPUs of its own")
    sidecar = {key: own[key] for key in ("name", *_OF_A_PART, "stop") if key in own}
    if own.get("read_only") != owner.get("read_only"):
        sidecar["read_only"] = "read_only" in own
    sidecar["resources"] = {key: own["resources"][key] for key in ("cpu", "memory")}
    merged = owner | {"sidecars": [*owner.get("sidecars", ()), sidecar]}
    for section in _SHARED:
        entries = merged[section] = dict(owner.get(section, {}))
        for key, value in own.get(section, {}).items():
            if entries.setdefault(key, value) != value and section != "labels":
                raise BadInput(f"the two differ in {key} under {section}")
    parse_job(merged)
    return merged


def _orders_after_folding(job: Job, owner: Job) -> dict[str, list[str]]:
    """Each job's `after`, once the owner stands for both."""
    orders: dict[str, list[str]] = {}
    for each in job.project.jobs.values():
        waiter = owner.name if each is job else each.name
        names = [owner.name if name == job.name else name for name in each.fields.get("after", ())]
        earlier = orders.get(waiter, [])
        orders[waiter] = [name for name in dict.fromkeys(earlier + names) if name != waiter]
    if find_cycle(orders):
        raise BadInput("another service must start between the two")
    return orders
