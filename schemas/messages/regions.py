"""Other regions, the progress of a global rollout, and the requests between regions."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field, SecretStr

from ..base import Message, Spec
from ..units import Name, Text

StageState = Literal[
    "pending", "rolling", "baking", "done", "failed", "skipped", "reverting", "reverted"
]


class AddPeer(Spec):
    url: Text = Field(max_length=2000, description="Its servers, separated by commas.")
    token: SecretStr = Field(description="One of its operators' tokens. Never shown again.")
    authority: Text = Field(default="", max_length=100_000, description="PEM, if it is private.")


class RegionView(Message):
    name: str
    local: bool
    url: str | None = None
    author: str | None = None
    created_at: datetime | None = None


class Stage(Message):
    """One region's part of a global rollout."""

    region: str
    count: int
    bake: float
    state: StageState = "pending"
    # What it waits for, or how it ended.
    reason: str = ""
    # These are the region's own numbers.
    revision: int | None = None
    rollout: int | None = None
    # What a revert goes back to. None: there is nothing to undo.
    previous: int | None = None
    healthy: int = 0
    bake_ends: float | None = None
    restarts_seen: int = 0
    crashes: int = 0


class GlobalProgress(Message):
    state: Literal["running", "reverting", "succeeded", "failed", "superseded"] = "running"
    # Why it failed.
    reason: str = ""
    regions: list[Stage]
    auto_revert: bool = False
    # The same spec has been through all its regions before.
    proven: bool = False

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "reverting")


class GlobalStatus(GlobalProgress):
    id: int
    job: str
    entitlement: str
    author: str
    # The whole status in a sentence.
    summary: str
    started_at: datetime
    ended_at: datetime | None


class RollGlobally(Spec):
    spec: dict[str, Any] = Field(description="A job document with `regions`.")


class RegionRequest(Spec):
    """A global rollout's request to a region. Without `spec` or `revert_to`, it asks for status."""

    job: Name
    entitlement: Name
    author: Text = Field(max_length=300)
    # Otherwise it has the rights of the entitlement's operator, whatever token it comes with.
    by_admin: bool = False
    # The same id again changes nothing.
    request_id: Text = Field(max_length=200)
    spec: dict[str, Any] | None = None
    revert_to: int | None = Field(default=None, ge=1, lt=2**63)
    # The revision that the global rollout made here, and its rollout.
    revision: int | None = Field(default=None, ge=1, lt=2**63)
    rollout: int | None = Field(default=None, ge=1, lt=2**63)


class RegionStatus(Message):
    """A region's answer."""

    revision: int
    rollout: int | None = None
    changed: bool = False
    # The revision that this request's rollout replaces, if it replaces one.
    previous: int | None = None
    # `displaced`: somebody else has changed, stopped or deleted the job.
    state: Literal["rolling", "rolled_out", "failed", "reverted", "displaced"]
    reason: str = ""
    count: int = 0
    healthy: int = 0
    # Tasks that should run and do not yet, for whatever cause.
    missing: int = 0
    # Tasks that are down although neither an operation nor a lost host explains it.
    unwell: int = 0
    restarts: int = 0
