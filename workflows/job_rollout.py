"""Starting `JobRollout` with a job's spec deploys that job.

This workflow records the revision, waits for the jobs in its `after`, waits for it to roll out, and
reverts it if it fails. The job's `JobControl` replaces the tasks, and marks the rollout as
succeeded or failed.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from ..activities.rollouts import (
    all_tasks_updated,
    begin_revert,
    canary_is_healthy,
    earlier_jobs_are_ready,
    promoted,
)
from ..activities.steps import Step
from ..schemas import names
from ..schemas.messages import rollout as r
from ..schemas.messages.steps import StepCall, StepResult
from . import callers, calls
from .procedure import Procedure

_FIRST_CHECK = 5.0


class RolloutFailed(Exception):
    """A task or an earlier job failed, a person aborted it, or a newer revision took its place."""


@workflow.defn
class JobRollout(Procedure):
    kind = names.ROLLOUT

    def __init__(self) -> None:
        super().__init__(key="")
        self.latest: r.Progress | None = None
        self._is_duplicate = self._reverting = False

    @workflow.run
    async def run(self, request: RawValue) -> r.Progress:
        submission = await self.record_revision(request)
        if submission.rollout is None:
            return await self.result()  # The job already runs this spec.
        try:
            if submission.is_queued:
                await self._follow(earlier_jobs_are_ready)
            elif submission.changed:
                await self.wait(_FIRST_CHECK, "the first tasks are being updated")
            if submission.has_canary:
                await self._follow(canary_is_healthy)
                await self._follow(promoted)
            await self._follow(all_tasks_updated)
        except RolloutFailed:
            # The revert is a new revision that copies the last good one, and has no canary. There
            # is none without `auto_revert`, or for a superseded rollout, a first deployment, a
            # batch job or a revert. The workflow fails either way.
            if revert := await self.step(begin_revert):
                await self._follow_revert(revert)
        return await self.result()

    async def record_revision(self, request: RawValue, *, locally: bool = True) -> r.Submission:
        info = workflow.info()
        origin = r.SubmitRollout(
            caller=callers.starter(), workflow_id=info.workflow_id, request_id=info.run_id
        )
        call, summary = (r.SUBMIT_ROLLOUT, r.Submission, request, origin), "record the revision"
        submission = await calls.try_locally(*call, summary=summary) if locally else None
        submission = submission or await calls.control(*call, summary=summary)
        self.key, self._is_duplicate = str(submission.rollout), submission.watches
        self.latest = r.Progress(
            job=submission.job,
            revision=submission.revision,
            rollout=submission.rollout,
            state="waiting"
            if submission.is_queued
            else "running"
            if submission.rollout
            else "succeeded",
            reason=submission.note,
        )
        calls.set_details(f"recorded {self.subject(())}")
        return submission

    async def _follow(self, step: Step[[], r.Progress]) -> None:
        self.latest = await self.until(step)
        # "reverting" means that it has failed and that `begin_revert` has yet to run.
        if self.latest.state in ("failed", "reverting", "superseded"):
            raise RolloutFailed

    async def _follow_revert(self, revert: int) -> None:
        assert self.latest is not None
        self.key, self._reverting, self.latest.state = str(revert), True, "reverting"
        end = await self.until(all_tasks_updated)
        how = "it was reverted" if end.state == "succeeded" else f"its revert ended: {end.reason}"
        self.latest.reason += f"; {how}"

    async def result(self) -> r.Progress:
        """The workflow fails unless its own revision was rolled out, even if the revert worked."""
        await workflow.wait_condition(workflow.all_handlers_finished)
        end = self.latest
        assert end is not None
        end.state = "failed" if end.state == "reverting" else end.state
        calls.set_details(f"{end.state}: {end.reason or self.subject(())}")
        if end.state != "succeeded":
            how = "was superseded" if end.state == "superseded" else "failed"
            message = f"revision {end.revision} of job {end.job} {how}: {end.reason}"
            raise ApplicationError(message, type=end.state, non_retryable=True)
        return end

    @workflow.query
    def progress(self) -> r.Progress | None:
        return self.latest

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
        await workflow.wait_condition(lambda: self.latest is not None)
        if self.latest is None or self.latest.rollout is None:
            raise ApplicationError("nothing is being rolled out", non_retryable=True)
        request = r.SteerRollout(
            rollout=self.latest.rollout, action=action, caller=callers.updater()
        )
        await calls.control(r.STEER_ROLLOUT, bool, request, summary=f"{action} {self.subject(())}")
        self.signalled = True

    def call(self, arguments: Sequence[Any]) -> StepCall:
        return StepCall(kind=None if self._is_duplicate else self.kind, key=self.key)

    def subject(self, arguments: Sequence[Any]) -> str:
        assert self.latest is not None
        revision = f"revision {self.latest.revision} of {self.latest.job}"
        return f"revert of {revision}" if self._reverting else revision

    async def keep_waiting(self, result: StepResult, value: Any) -> None:
        self.latest = self.latest if self._reverting else value
        # A second workflow for the same spec gets no signals, so it has to poll.
        poll = 30.0 if value.state in ("waiting", "canary", "paused") else 1.0
        await self.wait(poll if self._is_duplicate else result.wait or 0, result.reason)

    async def start_again(self) -> NoReturn:
        assert self.latest is not None
        await workflow.wait_condition(workflow.all_handlers_finished)
        calls.continue_as_new({"resume": self.latest.rollout})
