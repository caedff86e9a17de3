"""What the agent keeps on disk about its profile. Each change is saved before it is made."""

from pydantic import Field

from ...schemas.base import Message
from ...schemas.messages.host_steps import ApplyProfile
from ...schemas.pool import ProfileSpec


class Reboot(Message):
    generation: int
    from_boot: str
    asked_at: float
    # Arguments that an earlier profile added, and that must be gone after the boot.
    dropped: list[str]


class ProfileState(Message):
    # The newest request, and whether all that can be done about it has been.
    request: ApplyProfile | None = None
    settled: bool = True
    # Why it failed. While it is not settled, the host is going back to `applied`.
    failure: str | None = None
    # The last profile that was verified.
    applied: ProfileSpec | None = None
    # Kernel files that a profile has changed, and their values before any did.
    originals: dict[str, str] = Field(default_factory=dict)
    # What the boot loader was last told to add to the host's own arguments.
    kernel_args: list[str] = Field(default_factory=list)
    reboot: Reboot | None = None
