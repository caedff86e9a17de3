"""What the agent saves about each slot: the commands it received, and each attempt's progress."""

import logging
from typing import Literal

from pydantic import Field, ValidationError

from ..schemas.base import Message
from ..schemas.messages.agent_api import AttemptReport, Launch
from .driver import Handle
from .folder import AgentFolder

log = logging.getLogger(__name__)

# An attempt's intent only ever moves forward through this list.
Intent = Literal["prepare", "run", "stop", "remove"]


class RunRecord(Message):
    """The latest run of one of a task's processes."""

    # Set while a run may be alive.
    handle: Handle | None = None
    has_run: bool = False
    # In all the runs that have ended.
    oom_kills: int = 0
    # Times on the monotonic clock, which stays valid across agent restarts but not across reboots.
    started_at: float = 0
    stop_began: float | None = None
    signalled_at: float | None = None


class AttemptRecord(RunRecord):
    """Its own run is that of the main process."""

    report: AttemptReport
    intent: Intent
    # None if the attempt was stopped before this host had heard of it, or if the server refused it.
    launch: Launch | None = None
    # Set when a start command came and the server refused to send the launch. It is the reason.
    start_refused: str | None = None
    # The last boot in which the attempt was known to belong on this host.
    boot_id: str
    kill_by: float | None = None
    parts: dict[str, RunRecord] = Field(default_factory=dict)
    # Of each reloadable file, as the current run last read it.
    file_digests: dict[str, str] = Field(default_factory=dict)


class SlotRecord(Message):
    job: str
    index: int
    # No attempt up to this generation may start again, even if a late command asks for it.
    floor: int = -1
    attempts: dict[int, AttemptRecord] = Field(default_factory=dict)


def read_slots(folder: AgentFolder) -> list[SlotRecord]:
    slots = []
    for path in sorted(folder.slots.glob("[!.]*.json")):
        try:
            slots.append(SlotRecord.model_validate_json(folder.read_private(path)))
        except ValidationError:  # Do not log the error, because it could quote secrets.
            log.error("%s is damaged: its task is left alone until the next command for it", path)
    return slots
