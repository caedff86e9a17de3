"""Work on a volume, which a host does in the background and a workflow follows.

The workflow's call only names the action. The agent fetches the `Instructions` from the server,
which answers only while that action is still wanted. So no credential enters Temporal's history,
and a call that was delayed cannot begin anything.
"""

from typing import Literal

from pydantic import Field

from ..base import Message
from ..units import Name, Text
from .agent_api import Int32, Int64
from .host_steps import Remark

WORK_ON_VOLUME = "WorkOnVolume"  # WorkCall -> WorkReply
INSTRUCTIONS_PATH = "/api/v1/agent/volume-work"  # InstructionsRequest -> Instructions
USAGE_PATH = "/api/v1/agent/volume-usage"  # UsageReport -> Noted

WorkKind = Literal["move", "restore", "backup"]
# reserving: it waits for room on its destination.
# copying: data is copied while the task runs, and then the gate is asked for the task's stop.
# finishing: the task has exited, and the copy is completed and verified.
# verified: the gate may now switch the task to the new copy.
# starting: the task uses the new copy, and has yet to turn healthy.
# keeping: the old copy is kept for a grace period.
# A backup has only `copying` and then `pruning`, in which older backups are deleted.
Phase = Literal[
    "reserving",
    "copying",
    "finishing",
    "verified",
    "starting",
    "keeping",
    "pruning",
    "done",
    "failed",
]
# offer: let the destination read the volume. pull: copy it from there.
# carry_over: after a restore, copy in the volumes that the backup does not have.
Action = Literal["offer", "pull", "restore", "carry_over", "back_up", "forget"]
# stopped: no process had the volume. snapshot: it is from one instant. live: it was changing.
Consistency = Literal["stopped", "snapshot", "live"]


class WorkCall(Message):
    """Begins the action, or reports on it if it has begun. Repeat it to poll."""

    host: Name
    job: Name
    index: Int32
    id: Int64
    action: Action
    # Grows with each action of the work. A newer action ends an older one on the same host.
    serial: Int64
    # The volumes that the action reads or fills. Deleting them ends it.
    volume_id: Int64
    # How many seconds the agent waits for the action's end before it answers.
    wait: float = 2.0


class Offer(Message):
    """Where a destination can fetch a volume. It trusts this certificate and no other."""

    port: int = Field(ge=1, le=65535)
    certificate: Remark
    # By the source's clock. Whatever is written to the volume from now on has a later ctime.
    at: float


class WorkReply(Message):
    state: Literal["running", "done", "failed"] = "running"
    # For `failed`, why.
    detail: Remark = ""
    bytes: Int64 = 0
    percent: int = Field(default=0, ge=0, le=100)
    offer: Offer | None = None
    # Of a finished backup.
    snapshot: str = Field(default="", pattern="^[0-9a-f]{0,64}$")
    consistency: Consistency | None = None


class InstructionsRequest(WorkCall):
    agent_id: Text


class Instructions(Message):
    # The names of the volumes.
    volumes: list[Name] = Field(default_factory=list)
    # For `carry_over`.
    old_volume_id: int | None = None

    # The source lets in only a destination that knows this.
    token: str = Field(default="", repr=False)
    source_address: str = ""
    offer: Offer | None = None
    # Files that changed after this time, by the source's clock, are compared by their contents.
    changed_since: float | None = None
    # The task has exited, so the copy must end up equal to the source.
    is_last: bool = False
    # 0 for no limit.
    bytes_per_second: int = 0

    # The repository and its credentials.
    restic_env: dict[str, str] = Field(default_factory=dict, repr=False)
    before: list[list[str]] = Field(default_factory=list)
    # The backup to restore, or those to forget.
    snapshots: list[str] = Field(default_factory=list)


class VolumeUse(Message):
    job: Name
    index: Int32
    volume_id: Int64
    name: Name
    used: Int64
    # The filesystem keeps it within a limit.
    enforced: bool = False


class UsageReport(Message):
    """Every volume on the host. It is sent only when something has changed."""

    host: Name
    volumes: list[VolumeUse]


class Noted(Message):
    pass
