"""`kind: entitlement` and `kind: profile`."""

from typing import Literal

from pydantic import Field

from .base import Spec
from .units import Bytes, Cores, Duration, Name, Text


class Quota(Spec):
    """A limit that is left out does not apply."""

    hosts: int | None = Field(default=None, ge=0, le=100_000_000)
    cpu: Cores | None = None
    memory: Bytes | None = None


class Lend(Spec):
    # Idle hosts that are never lent.
    keep_hosts: int = Field(default=0, ge=0)
    # `HH:MM-HH:MM` in UTC. Default: always.
    window: Text | None = None
    recall_deadline: Duration = 120.0


class EntitlementSpec(Spec):
    kind: Literal["entitlement"] = "entitlement"
    name: Name
    quota: Quota = Field(default_factory=Quota)
    profile: Name | None = None
    require: dict[Text, Text] = Field(default_factory=dict)
    lend: Lend | None = None
    opportunistic: bool = False
    share: Name | None = None


class CpuSettings(Spec):
    governor: Text | None = None
    turbo: bool | None = None


class ProfileSpec(Spec):
    kind: Literal["profile"] = "profile"
    name: Name
    sysctls: dict[Text, Text] = Field(default_factory=dict)
    # Page size, such as `2Mi`, to number of pages.
    hugepages: dict[Text, int] = Field(default_factory=dict)
    transparent_hugepages: Literal["always", "madvise", "never"] | None = None
    cpu: CpuSettings = Field(default_factory=CpuSettings)
    filesystem: Literal["btrfs", "xfs", "ext4"] | None = None
    kernel_args: list[Text] = Field(default_factory=list)
