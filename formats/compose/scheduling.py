"""How many tasks a service has, where they run, how they are updated and what they may use."""

import re
from collections.abc import Callable

from ...schemas.units import format_bytes, format_duration
from .job import Job
from .nodes import Node

# A container has no limits unless they are set. A task always has them, and a job's defaults are
# too small for most stock images.
_CPU, _MEMORY = 1, "1Gi"
_TYPES = {"replicated": "service", "replicated-job": "batch", "global": "system"}


def add_scheduling(job: Job) -> None:
    deploy = job.service["deploy"]
    kind = _TYPES.get(deploy["mode"].text("replicated"))
    if kind is None:
        job.notes.drop(deploy["mode"], "use type: batch to run once, or system for every host")
    elif kind != "service":
        job.set(("type",), kind, deploy["mode"])
    for node in (job.service["scale"], deploy["replicas"]):
        if node.integer(default=1) != 1:
            job.set(("count",), node.integer(), node)
    _add_restarts(job)
    _add_update(job, deploy["update_config"])
    _add_placement(job, deploy["placement"])


def _add_restarts(job: Job) -> None:
    restart, policy = job.service["restart"], job.service["deploy"]["restart_policy"]
    node = policy["condition"] if policy["condition"] else restart
    condition, _, tries = restart.text().partition(":")
    condition = policy["condition"].text(condition)
    if job.fields.get("type") != "batch":
        if condition not in ("", "always", "unless-stopped", "any"):
            advice = "a service restarts whenever it exits: for one that runs once, set type: batch"
            job.notes.drop(node, advice)
    elif condition == "on-failure" and (tries.isdecimal() or policy["max_attempts"]):
        job.set(("retries",), policy["max_attempts"].integer(int(tries[:9] or 0)), node)
    elif condition not in ("", "no", "none", "false"):
        job.notes.drop(node, "a batch task is tried again only as often as its job's retries says")


def _add_update(job: Job, config: Node) -> None:
    parallelism = config["parallelism"]
    at_once: int | str = parallelism.integer(default=1) or "100%"
    if config["order"].text() == "start-first":
        job.set(("update", "max_surge"), at_once, config["order"])
    elif parallelism:
        job.set(("update", "max_unavailable"), at_once, parallelism)
    if seconds := max(config["monitor"].seconds(), config["delay"].seconds()):
        job.set(("update", "min_healthy"), format_duration(seconds), config)
    action = config["failure_action"]
    if action.text() == "rollback":
        job.set(("update", "auto_revert"), True, action)
    elif action.text() == "continue":
        job.notes.drop(action, "a rollout that fails stops: apply a repaired file to continue")


def _add_placement(job: Job, placement: Node) -> None:
    for constraint in placement["constraints"].items():
        label = re.fullmatch(r"(?:node|engine)\.labels\.([^\s=!]+) *== *(.+)", constraint.text())
        if label:
            job.set(("placement", "require", label[1]), label[2], constraint)
        else:
            job.notes.drop(constraint, "label the hosts, and name the label in placement.require")
    if most := placement["max_replicas_per_node"].integer():
        job.set(("placement", "max_per_host"), most, placement["max_replicas_per_node"])


def add_resources(job: Job) -> None:
    service, resources = job.service, job.service["deploy"]["resources"]
    limits, reserved = resources["limits"], resources["reservations"]
    cpu = _first(job, [limits["cpus"], service["cpus"]], [reserved["cpus"]], Node.number)
    memory = _first(
        job,
        [limits["memory"], service["mem_limit"]],
        [reserved["memory"], service["mem_reservation"]],
        Node.size,
    )
    cores = round(cpu.number(), 3) if cpu else _CPU
    job.set(("resources", "cpu"), int(cores) if cores == int(cores) else cores, cpu or service)
    size = format_bytes(memory.size()) if memory else _MEMORY
    job.set(("resources", "memory"), size, memory or service)
    if not (cpu and memory):
        job.notes.add(
            job.project.root,
            f"a task always has limits, so a service without them gets cpu: {_CPU} and "
            f"memory: {_MEMORY}: set each job's resources to what it needs",
        )
    for node in (service["pids_limit"], limits["pids"]):
        if node.integer() > 0:
            job.set(("resources", "pids"), node.integer(), node)
        elif node:
            job.notes.drop(
                node, "a task always has a limit: raise resources.pids if 4096 is too few"
            )
    _add_gpus(job, reserved["devices"])


def _first(
    job: Job, limits: list[Node], reservations: list[Node], amount: Callable[[Node], float]
) -> Node | None:
    """A task has one figure, which is both its reservation and its limit."""
    given = [node for node in limits + reservations if amount(node)]
    for node in given[1:]:
        if amount(node) != amount(given[0]):
            job.notes.drop(node, "a task reserves as much as its limit, which is in resources")
    if given and given[0] in reservations:
        job.notes.add(given[0], "is now also the limit: raise resources if the task needs more")
    return given[0] if given else None


def _add_gpus(job: Job, devices: Node) -> None:
    gpus = job.service["gpus"]
    requests = [gpus] if isinstance(gpus.value, str) else list(gpus.items())
    for device in devices.items():
        if "gpu" in [each.text() for each in device["capabilities"].items()]:
            requests.append(device)
        else:
            job.notes.drop(device, "a task can be given GPUs, but no other devices")
    total = 0
    for request in requests:
        is_short = isinstance(request.value, str)
        count = request if is_short else request["count"]
        named = [] if is_short else request["device_ids"].items()
        exact = count.text("all") not in ("all", "-1")
        total += count.integer() if exact else len(named) or 1
        if not exact:
            job.notes.add(request, "a task gets a number of any GPUs: check resources.gpu")
        request.read = True
    if total:
        job.set(("resources", "gpu"), total, requests[0])
