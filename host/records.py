"""What the agent keeps on disk about a slot: what it was told, and how far it has got."""

import logging
from typing import Literal

from pydantic import Field, ValidationError

from ..schemas.base import Message
from ..schemas.messages.agent_api import AttemptReport, Launch
from .driver import Handle
from .folder import AgentFolder

log = logging.getLogger(__name__)

# In the only order in which they can follow each other.
Intent = Literal["prepare", "run", "stop", "remove"]


class AttemptRecord(Message):
    report: AttemptReport
    intent: Intent
    # None for an attempt that was stopped before this host had heard of it.
    launch: Launch | None = None
    # The boot in which the attempt was last known to be wanted here.
    boot_id: str
    # Set while a run may be alive.
    handle: Handle | None = None
    has_run: bool = False
    # On the monotonic clock, which every agent of one boot shares.
    started_at: float = 0
    stop_began: float | None = None
    signalled_at: float | None = None
    kill_by: float | None = None


class SlotRecord(Message):
    job: str
    index: int
    # The tombstone: no attempt up to this generation starts again.
    floor: int = -1
    attempts: dict[int, AttemptRecord] = Field(default_factory=dict)


def read_slots(folder: AgentFolder) -> list[SlotRecord]:
    slots = []
    for path in sorted(folder.slots.glob("[!.]*.json")):
        try:
            slots.append(SlotRecord.model_validate_json(path.read_bytes()))
        except ValidationError:  # Its text could quote secrets.
            log.error("%s is damaged: its task is left as it is until the next order", path)
    return slots
