"""Who may act inside a task. Every such act is logged as an event before it begins."""

import shlex
from typing import Any

from ..schemas.access import Caller
from ..schemas.features import STREAMS
from ..schemas.job import JobSpec
from ..schemas.messages.streams import Copy, NoStream, Run, StreamRequest
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard.jobs import require_job, require_revision
from ..store.views.attempts import Target, running_attempt, unfinished_attempt

_LONGEST_MESSAGE = 1000


def admit(tx: Transaction, caller: Caller, name: str, task: int, action: Run | Copy) -> Target:
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    caller.require_manager(job.entitlement)
    find = unfinished_attempt if action.kind == "debug" else running_attempt
    target = find(tx, caller, name, task)
    # Check the revision that the task runs. It may belong to another entitlement, or need an admin.
    spec = JobSpec.model_validate(require_revision(tx, name, target.revision).spec)
    caller.require_manager(spec.entitlement)
    if (
        spec.host_mounts
        or spec.placement.whole_fleet
        or (spec.capabilities and spec.capabilities.add)
    ):
        caller.require_admin("run a command in a task that only an admin may start")
    kind, message, data = _event(task, action)
    tx.record(
        kind,
        message[:_LONGEST_MESSAGE],
        author=caller.name,
        entitlement=job.entitlement,
        job=name,
        host=target.host,
        data={"task": task, "attempt": target.generation, **data},
    )
    return target


def admit_stream(tx: Transaction, caller: Caller, request: StreamRequest) -> Target:
    caller.require_reader()
    target = admit(tx, caller, request.job, request.task, request.action)
    # An older agent could not even read the question. Raising also takes the event back.
    if STREAMS not in target.host_features:
        raise NoStream(
            f"the agent on {target.host} is too old for terminals, `tw debug`, `tw cp` and more "
            "than 1 MiB of input: upgrade it"
        )
    return target


def _event(task: int, action: Run | Copy) -> tuple[str, str, dict[str, Any]]:
    if isinstance(action, Copy):
        if action.kind == "download":
            message = f"began to copy {action.path} from task {task}"
            return "task.copy", message, {"direction": "download", "path": action.path}
        message = f"began to copy {action.name} to {action.path} in task {task}"
        return "task.copy", message, {"direction": "upload", **action.model_dump(exclude={"kind"})}
    place = f"a copy of task {task}" if action.kind == "debug" else f"task {task}"
    how = ", with a terminal" if action.terminal else ""
    data = {"command": action.command} | ({"terminal": True} if action.terminal else {})
    return f"task.{action.kind}", f"ran in {place}{how}: {shlex.join(action.command)}", data
