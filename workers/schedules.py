"""Keeps Temporal's Schedules equal to what PostgreSQL calls for.

Every scheduler does this, and each step is safe to repeat. Temporal is called only for a
difference, and for one listing now and then, which finds what was wiped or changed by others.
"""

import asyncio
import logging
import time
from datetime import timedelta

from temporalio import client as temporal
from temporalio.service import RPCError, RPCStatusCode

from ..schemas import cron, names
from ..schemas.errors import Unavailable
from ..schemas.settings import Settings
from ..store.db import Database
from ..store.shard import schedules

log = logging.getLogger(__name__)

LISTING_PERIOD = 20.0
_CALL = timedelta(seconds=10)
_AT_ONCE = 10
# A cron run that Temporal was down for is made up within this time. Other runs never are.
_CRON_CATCH_UP, _OTHER_CATCH_UP = timedelta(hours=1), timedelta(seconds=10)
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=6)


class Schedules:
    def __init__(self, database: Database, client: temporal.Client, settings: Settings) -> None:
        self._database, self._client, self._settings = database, client, settings
        # The note of each schedule that Temporal is believed to have.
        self._present: dict[str, str] = {}
        self._list_at = 0.0

    async def reconcile(self) -> None:
        try:
            if time.monotonic() >= self._list_at:
                self._present = await self._listing()
                self._list_at = time.monotonic() + LISTING_PERIOD
        except RPCError as error:
            raise Unavailable(error.message) from None
        wanted, is_complete = await self._database.call(schedules.wanted, self._settings)
        stale = [key for key, each in wanted.items() if self._present.get(key) != _note(each)]
        stale += self._present.keys() - wanted.keys() if is_complete else ()
        for start in range(0, len(stale), _AT_ONCE):
            batch = stale[start : start + _AT_ONCE]
            await asyncio.gather(*(self._settle(key, wanted.get(key)) for key in batch))

    async def _listing(self) -> dict[str, str]:
        return {
            each.id: (each.schedule and each.schedule.state.note) or ""
            async for each in await self._client.list_schedules(rpc_timeout=_CALL)
            if each.id.startswith(schedules.PREFIX)
        }

    async def _settle(self, key: str, wanted: schedules.Wanted | None) -> None:
        try:
            if wanted:
                await self._write(key, _schedule(key, wanted))
                self._present[key] = _note(wanted)
            else:
                await self._client.get_schedule_handle(key).delete(rpc_timeout=_CALL)
                del self._present[key]
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                self._present.pop(key, None)
            else:
                log.warning("cannot write the schedule %s: %s", key, error.message)

    async def _write(self, key: str, schedule: temporal.Schedule) -> None:
        try:
            await self._client.create_schedule(key, schedule, rpc_timeout=_CALL)
        except temporal.ScheduleAlreadyRunningError:
            handle = self._client.get_schedule_handle(key)
            await handle.update(lambda _: temporal.ScheduleUpdate(schedule), rpc_timeout=_CALL)


def _note(wanted: schedules.Wanted) -> str:
    """Identifies the schedule's settings, since a listing shows little besides the note."""
    when = wanted.when
    return f"{when} (UTC)" if isinstance(when, str) else f"every {when:g}s"


def _schedule(key: str, wanted: schedules.Wanted) -> temporal.Schedule:
    if isinstance(wanted.when, str):
        spec, catch_up = temporal.ScheduleSpec(_calendars(wanted.when)), _CRON_CATCH_UP
    else:
        every = temporal.ScheduleIntervalSpec(timedelta(seconds=max(1, round(wanted.when))))
        spec, catch_up = temporal.ScheduleSpec(intervals=[every]), _OTHER_CATCH_UP
    return temporal.Schedule(
        action=temporal.ScheduleActionStartWorkflow(
            wanted.workflow,
            args=wanted.arguments,
            id=key.removeprefix(schedules.PREFIX),
            task_queue=names.MAIN_QUEUE,
            task_timeout=_WORKFLOW_TASK_TIMEOUT,
        ),
        spec=spec,
        policy=temporal.SchedulePolicy(temporal.ScheduleOverlapPolicy.SKIP, catch_up),
        state=temporal.ScheduleState(note=_note(wanted)),
    )


def _calendars(line: str) -> list[temporal.ScheduleCalendarSpec]:
    return [
        temporal.ScheduleCalendarSpec(
            minute=_ranges(each.minutes),
            hour=_ranges(each.hours),
            day_of_month=_ranges(each.days),
            month=_ranges(each.months),
            day_of_week=_ranges(each.weekdays),
        )
        for each in cron.calendars(line)
    ]


def _ranges(values: set[int]) -> list[temporal.ScheduleRange]:
    starts = sorted(value for value in values if value - 1 not in values)
    ends = sorted(value for value in values if value + 1 not in values)
    return [temporal.ScheduleRange(start, end) for start, end in zip(starts, ends, strict=True)]
