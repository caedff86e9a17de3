"""`JobRollout`'s activities."""

import json

from pydantic import ValidationError
from temporalio import activity
from temporalio.common import RawValue

from ..schemas.errors import BadInput
from ..schemas.messages import rollout as r
from ..store import job_commands, rollout_progress, rollouts, submissions
from ..store.db import outbox
from ..store.db.database import Transaction
from ..store.directory import tokens
from .context import Control, attended


class Rollouts:
    def __init__(self, control: Control) -> None:
        self._database, self._settings = control.database, control.settings

    @activity.defn(name=r.SUBMIT_ROLLOUT)
    async def submit(self, given: RawValue, start: r.SubmitRollout) -> r.Submission:
        def record(tx: Transaction) -> r.Submission:
            caller = tokens.caller_by_id(tx, start.caller)
            origin = rollouts.Origin(caller, start.workflow_id, start.request_id)
            return submissions.carry_out(tx, origin, _read_input(given))

        return await attended(self._database.call(record))

    @activity.defn(name=r.CHECK_ROLLOUT)
    async def check(self, given: r.CheckRollout) -> r.Checked:
        call = self._database.call
        stamp = await attended(call(outbox.begin_look, "rollout", str(given.rollout)))
        checked = await attended(
            call(rollout_progress.check, given.rollout, given.workflow_id, stamp)
        )
        checked.history_limit = self._settings.history_limit
        return checked

    @activity.defn(name=r.STEER_ROLLOUT)
    async def steer(self, given: r.SteerRollout) -> bool:
        def record(tx: Transaction) -> bool:
            job_commands.steer(
                tx, tokens.caller_by_id(tx, given.caller), given.rollout, given.action
            )
            return True

        return await attended(self._database.call(record))


def _read_input(given: RawValue) -> r.RolloutInput:
    try:
        return r.RolloutInput.model_validate(json.loads(given.payload.data))
    except (ValidationError, ValueError, RecursionError):
        raise BadInput('JobRollout takes one argument: {"spec": <the job as JSON>}') from None
