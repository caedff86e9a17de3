"""Tells the server how much of the disk each volume uses."""

import asyncio
import contextlib
import logging
import time

from ...schemas.errors import Refusal
from ...schemas.messages.volumes import USAGE_PATH, Noted, UsageReport, VolumeUse
from ..errors import SetupError, describe
from ..folder import AgentFolder
from ..heartbeat import Session
from . import storage

log = logging.getLogger(__name__)

# Volumes are measured once in this many heartbeats, but for at most this share of the time.
_HEARTBEATS, _SHARE_OF_TIME = 4, 0.02
# A report that has not changed is repeated this often, since a volume's `size` may have.
_REPEAT = 100


async def measure_all(folder: AgentFolder) -> list[VolumeUse]:
    found = []
    for job, index, volume_id in folder.volumes_present():
        for volume in storage.volumes_in(folder.of_volumes(job, index, volume_id)):
            # It may have been deleted meanwhile, or be some other folder that was put there.
            with contextlib.suppress(OSError, SetupError, ValueError):
                used, enforced = await storage.measure(volume)
                slot = {"job": job, "index": index, "volume_id": volume_id, "name": volume.name}
                found.append(VolumeUse.model_validate(slot | {"used": used, "enforced": enforced}))
    return found


async def report_usage(folder: AgentFolder, session: Session) -> None:
    sent: list[VolumeUse] | None = None
    unchanged = 0
    while True:
        began = time.monotonic()
        volumes = await measure_all(folder)
        took, unchanged = time.monotonic() - began, unchanged + 1
        if volumes != sent or (volumes and unchanged >= _REPEAT):
            report = UsageReport(host=session.host, volumes=volumes)
            try:
                await session.link.call(USAGE_PATH, report, Noted)
                sent, unchanged = volumes, 0
            except Refusal as error:
                log.debug("cannot report the use of volumes: %s", describe(error))
        await asyncio.sleep(max(_HEARTBEATS * session.interval, took / _SHARE_OF_TIME))
