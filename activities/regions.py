"""The steps of `GlobalRollout`. The key is the job's name.

Other regions' tokens are read here, and never pass through Temporal.
"""

import asyncio
import tempfile
from collections.abc import Callable
from functools import partial

from ..planning import regions as rules
from ..schemas.access import SYSTEM
from ..schemas.errors import BadInput, Conflict, Forbidden, NotFound, Refusal
from ..schemas.messages.procedures import Regions
from ..schemas.messages.regions import GlobalProgress, RegionRequest, RegionStatus
from ..schemas.settings import Settings
from ..sdk.client import Client
from ..store.db import Transaction
from ..store.directory import global_rollouts, peers
from . import region_requests
from .context import Control
from .steps import Wait, condition, last_step, remote_step, step

_TIMEOUT = 15.0
_LONGEST_REASON = 1000

Judge = Callable[[GlobalProgress, RegionStatus, float], GlobalProgress]


@last_step
def next_global_rollout(tx: Transaction, settings: Settings, job: str) -> Regions | None:
    """The job's open global rollout, if it has one."""
    row = global_rollouts.latest(tx, job)
    if row is None or row.ended_at is not None:
        return None
    stages = GlobalProgress.model_validate(row.journey).regions
    return Regions(id=row.id, names=[stage.region for stage in stages if stage.state != "done"])


@step
def regions_to_revert(tx: Transaction, settings: Settings, job: str, id: int) -> list[str]:
    """The regions to revert, the latest first. Empty unless the job has `auto_revert`."""
    return [stage.region for stage in rules.to_revert(global_rollouts.progress_of(tx, id))]


async def _advance(
    control: Control, id: int, region: str, phase: rules.Phase, judge: Judge
) -> Wait | bool:
    """Asks the region, if it is in this phase. Returns False once the rollout has failed."""
    call, local = control.database.call, control.settings.region
    if request := await call(global_rollouts.request_for, local, id, region, phase):
        decide: Callable[[GlobalProgress, float], GlobalProgress]
        try:
            status = await _ask(control, region, request)
            decide = lambda progress, now: judge(progress, status, now)  # noqa: E731
        except (BadInput, Conflict, Forbidden, NotFound) as refusal:
            decide = partial(rules.after_refusal, why=str(refusal)[:_LONGEST_REASON])
        except Refusal as error:
            # An outage or an expired token can be fixed while the rollout waits.
            decide = partial(rules.after_silence, why=str(error)[:_LONGEST_REASON])
        if (pause := await call(global_rollouts.advance, id, region, phase, decide)) is not None:
            return Wait(rules.summary(await call(global_rollouts.progress_of, id)), pause)
    return (await call(global_rollouts.progress_of, id)).state in ("running", "succeeded")


async def _ask(control: Control, region: str, request: RegionRequest) -> RegionStatus:
    if region == control.settings.region:
        return await control.database.call(region_requests.carry_out, SYSTEM, request)
    access = await control.database.call(peers.access_to, control.settings, region)
    return await asyncio.to_thread(_send, access, region, request)


def _send(access: peers.Access, region: str, request: RegionRequest) -> RegionStatus:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(access.authority)
        file.flush()
        authority = file.name if access.authority else None
        with Client(access.url, access.token, ca_file=authority, timeout=_TIMEOUT) as peer:
            return peer.regions.order(region, request)


@remote_step
async def submit_to_region(control: Control, job: str, id: int, region: str) -> Wait | bool:
    return await _advance(control, id, region, "pending", rules.after_submission)


@condition
@remote_step
async def region_is_updated(control: Control, job: str, id: int, region: str) -> Wait | bool:
    return await _advance(control, id, region, "rolling", rules.follow_rollout)


@condition
@remote_step
async def region_has_baked(control: Control, job: str, id: int, region: str) -> Wait | bool:
    return await _advance(control, id, region, "baking", rules.follow_bake)


@remote_step
async def submit_revert(control: Control, job: str, id: int, region: str) -> Wait | bool:
    return await _advance(control, id, region, "to_revert", rules.follow_revert)


@condition
@remote_step
async def region_is_reverted(control: Control, job: str, id: int, region: str) -> Wait | bool:
    return await _advance(control, id, region, "reverting", rules.follow_revert)
