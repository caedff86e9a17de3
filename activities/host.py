"""The Temporal activities on the queue of a real or simulated host."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel
from temporalio import activity
from temporalio.exceptions import ApplicationError

from ..schemas.errors import Unavailable
from ..schemas.messages import host_steps as steps
from ..schemas.messages.volumes import WORK_ON_VOLUME, WorkCall, WorkReply

_HEARTBEAT_SECONDS = 2.0


class TaskSteps(Protocol):
    async def make_root_filesystem(self, request: steps.Attempts) -> steps.StepDone: ...

    async def start(self, request: steps.Attempts) -> steps.StepDone: ...

    async def reload(self, request: steps.Attempts) -> steps.StepDone: ...

    async def stop(self, request: steps.StopAttempts) -> steps.StepDone: ...

    async def tear_down(self, request: steps.TearDown) -> steps.TornDown: ...


class Host(Protocol):
    @property
    def tasks(self) -> TaskSteps: ...

    async def fetch_image(self, request: steps.FetchImage) -> steps.FetchedImage: ...

    async def apply_profile(self, request: steps.ApplyProfile) -> steps.ProfileOutcome: ...

    async def run_action(self, request: steps.RunAction) -> steps.ActionOutcome: ...

    async def work_on_volume(self, call: WorkCall) -> WorkReply: ...


class Step(NamedTuple):
    request: type[BaseModel]
    run: Callable[[Any], Awaitable[BaseModel]]


def host_steps(host: Host) -> dict[str, Step]:
    return {
        steps.FETCH_IMAGE: Step(steps.FetchImage, host.fetch_image),
        steps.MAKE_ROOT_FILESYSTEM: Step(steps.Attempts, host.tasks.make_root_filesystem),
        steps.START_TASKS: Step(steps.Attempts, host.tasks.start),
        steps.RELOAD_TASKS: Step(steps.Attempts, host.tasks.reload),
        steps.STOP_TASKS: Step(steps.StopAttempts, host.tasks.stop),
        steps.TEAR_DOWN_TASKS: Step(steps.TearDown, host.tasks.tear_down),
        steps.APPLY_PROFILE: Step(steps.ApplyProfile, host.apply_profile),
        steps.RUN_ACTION: Step(steps.RunAction, host.run_action),
        WORK_ON_VOLUME: Step(WorkCall, host.work_on_volume),
    }


def host_activities(named: Mapping[str, Step]) -> list[Callable[..., Any]]:
    return [_as_activity(name, step) for name, step in named.items()]


def _as_activity(name: str, step: Step) -> Callable[..., Any]:
    @activity.defn(name=name)
    async def run(request: dict[str, Any]) -> BaseModel:
        # The step keeps running if the activity is cancelled, so a retry finds the work done.
        work = asyncio.ensure_future(step.run(step.request.model_validate(request)))
        while not (await asyncio.wait([work], timeout=_HEARTBEAT_SECONDS))[0]:
            activity.heartbeat()
        try:
            return work.result()
        except Unavailable as error:
            raise ApplicationError(str(error), type="Unavailable") from None

    return run
