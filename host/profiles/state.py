"""What the agent saves about its profile. Each change is saved before it is made."""

from pydantic import Field

from ...schemas.base import Message
from ...schemas.messages.host_steps import ApplyProfile
from ...schemas.pool import ProfileSpec


class Reboot(Message):
    generation: int
    from_boot: str
    asked_at: float
    # Arguments that an earlier profile added, which must be gone after the reboot.
    dropped: list[str]


class ProfileState(Message):
    # The newest request, and whether it is finished: either applied or rolled back.
    request: ApplyProfile | None = None
    settled: bool = True
    # Why the request failed. Until `settled` is set, the host is rolling back to `applied`.
    failure: str | None = None
    # The last profile that was verified.
    applied: ProfileSpec | None = None
    # The original value of each kernel file that a profile has changed.
    originals: dict[str, str] = Field(default_factory=dict)
    # What the boot loader was last told to add to the host's own arguments.
    kernel_args: list[str] = Field(default_factory=list)
    reboot: Reboot | None = None
