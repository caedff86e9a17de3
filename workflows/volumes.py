"""Moves, restores and backs up a task's volumes.

Hosts do the work in the background, and these workflows follow it. None of them stops or starts a
task: the gate does, when the work's phase allows it. `planning/gate/volume_work.py` has that rule.
"""

from temporalio import workflow

from ..activities import volume_steps as steps
from ..activities.steps import Step
from ..schemas import names
from ..schemas.messages.volumes import WORK_ON_VOLUME, WorkCall, WorkReply
from . import calls
from .procedure import Procedure

_TIME_TO_ANSWER = 10.0


class _VolumeProcedure(Procedure):
    async def on_hosts(self, step: Step[[], WorkCall | None]) -> None:
        """Has hosts run the step's actions, and follows each, until the step has no more."""
        while call := await self.until(step):
            while call:
                call = await self.step(steps.note_host_reply, call, await _ask(call))
                await self.start_again_if_long()

    def subject(self, arguments: object) -> str:
        job, index, _ = self.key.split("/")
        return f"task {index} of {job}"


async def _ask(call: WorkCall) -> WorkReply | str:
    summary = f"{call.action.replace('_', ' ')} on {call.host}"
    try:
        return await calls.on_host(
            call.host,
            WORK_ON_VOLUME,
            WorkReply,
            call,
            summary=summary,
            timeout=call.wait + _TIME_TO_ANSWER,
        )
    except calls.NoReply as error:
        return str(error)


@workflow.defn
class VolumeMove(_VolumeProcedure):
    kind = names.VOLUME_WORK["move"]

    @workflow.run
    async def run(self, key: str) -> None:
        await self.until(steps.destination_is_reserved)
        await self.on_hosts(steps.copy_while_running)
        # The gate has asked the controller and the budget, and has stopped the task.
        await self.on_hosts(steps.copy_changes_and_verify)
        # The gate now starts the task on its destination.
        await self.until(steps.task_is_healthy_on_new_copy)
        await self.until(steps.grace_period_is_over)
        await self.finish(steps.delete_old_copy)


@workflow.defn
class VolumeRestore(_VolumeProcedure):
    kind = names.VOLUME_WORK["restore"]

    @workflow.run
    async def run(self, key: str) -> None:
        await self.until(steps.destination_is_reserved)
        await self.on_hosts(steps.restore_beside_volume)
        # The gate has asked the controller and the budget, and has stopped the task.
        await self.on_hosts(steps.add_other_volumes)
        # The gate now starts the task on what was restored.
        await self.until(steps.task_is_healthy_on_new_copy)
        await self.until(steps.grace_period_is_over)
        await self.finish(steps.delete_old_copy)


@workflow.defn
class VolumeBackup(_VolumeProcedure):
    kind = names.VOLUME_WORK["backup"]

    @workflow.run
    async def run(self, key: str) -> None:
        await self.on_hosts(steps.make_backup)
        await self.on_hosts(steps.forget_old_backups)
        await self.finish(steps.end_backup)


@workflow.defn
class BackupSchedule(Procedure):
    """Sleeps until one of a job's backups is due. It makes up for an outage."""

    kind = names.BACKUP_SCHEDULE

    @workflow.run
    async def run(self, job: str) -> None:
        await self.until(steps.begin_due_backups)
