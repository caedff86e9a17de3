"""Runs the ready-made controllers for jobs that name one."""

import base64
from collections.abc import Mapping
from contextlib import aclosing, suppress

from pydantic import SecretStr
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ..planning.jobs.hooks import command_for
from ..schemas.errors import NotFound, Unavailable
from ..schemas.job import JobSpec
from ..schemas.messages import relay as messages
from ..schemas.messages.job_control import BUILTIN_TASK_CONTROL
from ..schemas.tables.jobs import Job
from ..schemas.taskcontrol import Request, Response
from ..sdk.access import Method
from ..sdk.controllers import builtin_controller
from ..sdk.controllers.credentials import Credentials
from ..sdk.controllers.wire import Wire
from ..store.broker import relay
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import jobs, secrets
from ..store.shard.revisions import read_revisions
from .context import Control, with_heartbeats

_MOST_OUTPUT = 8 * 1024 * 1024


class BuiltinControllers:
    def __init__(self, control: Control) -> None:
        self._control = control

    @activity.defn(name=BUILTIN_TASK_CONTROL)
    async def task_control(self, request: Request) -> Response:
        spec, request = await with_heartbeats(self._control.database.call(_load, request))
        if spec.controller is None or spec.controller.builtin is None:
            raise ApplicationError("the job has changed", category=ApplicationErrorCategory.BENIGN)
        key = self._control.settings.secret_key
        wire = await with_heartbeats(
            self._control.database.call(read_credentials, key, spec, request)
        )
        controller = builtin_controller(
            spec, _ThroughAgents(self._control, spec), wire, request.tasks
        )
        return await with_heartbeats(controller.respond(request))


def _load(tx: Transaction, request: Request) -> tuple[JobSpec, Request]:
    tx = homes.of_job(tx, request.job)
    job = tx.get(Job, request.job)
    assert job is not None
    return jobs.spec_of(tx, job), jobs.whole_request(tx, request) if request.more else request


def read_credentials(
    tx: Transaction, key: SecretStr | None, spec: JobSpec, request: Request
) -> Wire:
    """Reads the controller's secrets here, so that they stay out of Temporal's history."""
    tx = homes.of_job(tx, request.job)

    def credentials(spec: JobSpec, versions: Mapping[str, int]) -> Credentials:
        if spec.controller is None:
            return Credentials()
        values = {
            name: secrets.read_secret(
                tx,
                key,
                spec.entitlement,
                name,
                versions.get(name) or secrets.latest_version(tx, spec.entitlement, name),
            )
            for name in spec.controller.secrets_needed()
        }
        return Credentials.of(spec.controller, values)

    earlier = {}
    running = {(request.job, task.revision) for task in request.tasks}
    for _, revision in read_revisions(tx, running):
        # An old revision's secret may be unreadable. The newest credentials may still work.
        with suppress(NotFound, Unavailable):
            earlier[revision.number] = credentials(revision.spec, revision.secret_versions)
    return Wire(credentials(spec, {}), earlier)


class _ThroughAgents:
    """Reaches a task through its agent, so that no team's command runs in the control plane."""

    def __init__(self, control: Control, spec: JobSpec) -> None:
        self._control, self._spec, self._job = control, spec, spec.name

    async def http(
        self, index: int, port: str, path: str, method: Method, body: str, timeout: float
    ) -> tuple[int, str]:
        host, attempt = await self._find(index)
        probe = {"port": port, "path": path, "method": method, "body": body, "timeout": timeout}
        return await self._ask(host, messages.HttpProbe.model_validate(attempt | probe))

    async def run(self, index: int, command: list[str], timeout: float) -> tuple[int, str]:
        host, attempt = await self._find(index)
        running = await self._control.database.call(jobs.spec_of_task, self._job, index)
        if (own := command_for(command, self._spec, running or self._spec)) is None:
            return 0, ""
        run = {"command": own, "timeout": timeout, "substitute": True}
        return await self._ask(host, messages.Exec.model_validate(attempt | run))

    async def _find(self, index: int) -> tuple[str, dict[str, object]]:
        row = await self._control.database.call(jobs.reachable_attempt, self._job, index)
        if row is None:
            raise Unavailable(f"task {index} is not on a host that answers")
        return row[0], {"job": self._job, "index": index, "generation": row[1]}

    async def _ask(self, host: str, what: messages.Ask) -> tuple[int, str]:
        control, output = self._control, bytearray()
        async with aclosing(
            relay.ask(control.database, control.notifications, host, what)
        ) as answers:
            async for answer in answers:
                for chunk in answer.chunks:
                    output += base64.b64decode(chunk.data)
                if answer.error or len(output) > _MOST_OUTPUT:
                    raise Unavailable(answer.error or "the task's answer is too long")
                if answer.code is not None:
                    return answer.code, output.decode(errors="replace")
        raise Unavailable("the task gave no answer")
