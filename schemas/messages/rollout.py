"""The input, progress and result of `JobRollout`."""

from typing import Any

from pydantic import Field

from ..base import Message, Spec
from ..plan import DocumentWarning
from ..units import Name

WORKFLOW = "JobRollout"
SUBMIT_ROLLOUT = "SubmitRollout"
STEER_ROLLOUT = "SteerRollout"
# Notified with the workflow's id once it has recorded its input.
SUBMITTED_CHANNEL = "opentwine_submitted"


class Revert(Spec):
    job: Name
    # Default: the last revision before the present one that was rolled out.
    to: int | None = Field(default=None, ge=1, lt=2**63)


class RolloutInput(Spec):
    """One of `spec`, `revert` and `resume`."""

    spec: dict[str, Any] | None = None
    # Refuse unless this is the job's revision; 0 for a job that does not exist.
    if_revision: int | None = Field(default=None, ge=0, lt=2**63)
    revert: Revert | None = None
    # The id of a recorded rollout that has no workflow to follow it.
    resume: int | None = Field(default=None, ge=1, lt=2**63)


class SubmitRollout(Message):
    caller: str | None
    workflow_id: str
    request_id: str


class Submission(Message):
    job: str
    revision: int
    # None if there is nothing to wait for.
    rollout: int | None
    changed: bool
    note: str = ""
    warnings: list[DocumentWarning] = Field(default_factory=list)
    workflow_id: str = ""
    # It waits for `tw job promote` after its first tasks.
    has_canary: bool = False
    # It waits for the jobs in its `after` before it begins.
    is_queued: bool = False
    # The rollout belongs to the workflow of an earlier request for the same spec.
    watches: bool = False


class Progress(Message):
    job: str
    revision: int
    rollout: int | None = None
    # waiting, running, canary, paused, reverting, succeeded, failed or superseded.
    state: str
    updated: int = 0
    count: int = 0
    # Why it failed, or what it waits for.
    reason: str = ""


class SteerRollout(Message):
    rollout: int
    action: str
    caller: str | None
