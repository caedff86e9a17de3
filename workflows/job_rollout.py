"""`JobRollout`: starting it with a job's spec is deploying that job."""

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..schemas.messages import rollout as r
from ..schemas.names import LOOK_SIGNAL
from . import callers, steps

_FIRST_CHECK = 5.0


@workflow.defn(name=r.WORKFLOW)
class JobRollout:
    def __init__(self) -> None:
        self._progress: r.Progress | None = None
        self._woken = False

    @workflow.run
    async def run(self, given: RawValue) -> r.Progress:
        info = workflow.info()
        origin = r.SubmitRollout(
            caller=callers.starter(), workflow_id=info.workflow_id, request_id=info.run_id
        )
        submission = await steps.control(r.SUBMIT_ROLLOUT, r.Submission, given, origin)
        self._progress = progress = r.Progress(
            job=submission.job,
            revision=submission.revision,
            rollout=submission.rollout,
            state="running" if submission.rollout else "succeeded",
            reason=submission.note,
        )
        again: float | None = _FIRST_CHECK if submission.changed else 0
        while progress.rollout and again is not None:
            await steps.wait(lambda: self._woken, again or 0.01)
            self._woken = False
            check = r.CheckRollout(rollout=progress.rollout, workflow_id=info.workflow_id)
            checked = await steps.control(r.CHECK_ROLLOUT, r.Checked, check)
            self._progress = progress = checked.progress
            again = checked.again
            if again is not None and steps.history_is_long(checked.history_limit):
                await workflow.wait_condition(workflow.all_handlers_finished)
                workflow.continue_as_new({"resume": progress.rollout})
        await workflow.wait_condition(workflow.all_handlers_finished)
        if progress.state != "succeeded":
            raise ApplicationError(
                f"revision {progress.revision} of job {progress.job} {_ending(progress)}",
                type=progress.state,
                non_retryable=True,
            )
        return progress

    @workflow.signal(name=LOOK_SIGNAL)
    def look(self) -> None:
        self._woken = True

    @workflow.query
    def progress(self) -> r.Progress | None:
        return self._progress

    @workflow.update
    async def pause(self) -> None:
        await self._steer("pause")

    @workflow.update
    async def resume(self) -> None:
        await self._steer("resume")

    @workflow.update
    async def promote(self) -> None:
        await self._steer("promote")

    @workflow.update
    async def abort(self) -> None:
        await self._steer("abort")

    async def _steer(self, action: str) -> None:
        await workflow.wait_condition(lambda: self._progress is not None)
        if self._progress is None or self._progress.rollout is None:
            raise ApplicationError("nothing is being rolled out", non_retryable=True)
        wish = r.SteerRollout(
            rollout=self._progress.rollout, action=action, caller=callers.updater()
        )
        await steps.control(r.STEER_ROLLOUT, bool, wish)
        self._woken = True


def _ending(progress: r.Progress) -> str:
    how = "was superseded" if progress.state == "superseded" else "failed"
    return f"{how}: {progress.reason}"
