"""Volumes, their backups, and the work on them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from ..base import Message, Spec
from ..messages.volumes import Consistency, Phase, WorkKind
from ..units import Name, Text
from .common import Index

# in_use: its task runs or is about to. unused: kept for a task that is stopped, scaled in or
# deleted. incoming: a move or a restore is filling it. replaced: kept for a while after one.
# unknown: its host has it, and no job does.
VolumeState = Literal["in_use", "unused", "incoming", "replaced", "unknown"]


class VolumeView(Message):
    job: str
    index: int
    name: str
    # The folder on its host is `volumes/JOB.INDEX.VOLUME_ID/NAME`.
    volume_id: int
    host: str
    entitlement: str | None = None
    state: VolumeState
    # 0 if it has none.
    size: int = 0
    # None until its host has measured it.
    used: int | None = None
    # The filesystem keeps it within a limit.
    enforced: bool = False
    # How many bytes it uses beyond its size.
    excess: int = 0
    last_backup: datetime | None = None
    # What is under way or wrong.
    note: str = ""


class BackupView(Message):
    # restic's id of the snapshot.
    id: str
    # Grows with each backup of the job.
    number: int
    job: str
    index: int
    host: str
    volumes: list[str]
    created_at: datetime
    bytes: int
    consistency: Consistency | None
    # Empty if it was made on schedule.
    author: str


class WorkView(Message):
    id: int
    job: str
    index: int
    kind: WorkKind
    phase: Phase
    host: str
    to_host: str | None
    bytes: int
    percent: int
    # The backup that it has made, or restores.
    backup: str
    # Why it or its last try failed.
    error: str
    # What the gate waits for, before it stops or after it starts the task.
    waiting: str
    # The task may be stopped: what is left to copy is only what has changed.
    ready: bool
    started_at: datetime
    ended_at: datetime | None

    @property
    def succeeded(self) -> bool | None:
        """None while it is under way. Deleting old copies and old backups goes on afterwards."""
        if self.phase == "failed" or (self.phase == "starting" and self.error):
            return False
        return True if self.phase in ("keeping", "done") else None


class MoveVolume(Spec):
    task: Index
    to: Name


class BackUp(Spec):
    # Default: every task that has a volume.
    task: Index | None = None


class RestoreVolume(Spec):
    task: Index
    # The start of the id of any of the job's backups. Default: the task's newest.
    backup: Text | None = Field(default=None, max_length=64)
