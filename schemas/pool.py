"""`kind: entitlement` and `kind: profile`."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from .backups import Repository
from .base import Spec, added
from .mistakes import Mistake, quoted, refuse, repeats
from .text_fields import Governor, KernelArgument, Labels, Line, PageSize, SysctlName
from .units import Bytes, Cores, Duration, Name, Text, parse_bytes

_MAX_HOSTS = 100_000_000
_CLOCK = "([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"


def _window_minutes(window: str) -> tuple[int, int]:
    """The minutes after midnight at which the window opens and closes."""
    match = re.fullmatch(f"{_CLOCK} ?- ?{_CLOCK}", window)
    if not match:
        raise ValueError(f"{quoted(window)} is not a window: write it like 22:00-06:00, in UTC")
    opens = (int(match[1]) * 60 + int(match[2])) % (24 * 60)
    closes = int(match[3]) * 60 + int(match[4])
    if opens == closes:
        raise ValueError(f"{window} starts and ends at once: leave the window out to lend all day")
    return opens, closes


class Quota(Spec):
    """A limit that is left out does not apply."""

    hosts: int | None = Field(default=None, ge=0, le=_MAX_HOSTS)
    cpu: Cores | None = None
    memory: Bytes | None = None


class Lend(Spec):
    # Idle hosts that are never lent.
    keep_hosts: int = Field(default=0, ge=0, le=_MAX_HOSTS)
    # `HH:MM-HH:MM` in UTC. Default: always.
    window: Text | None = None
    recall_deadline: Duration = 120.0

    @field_validator("window")
    @classmethod
    def _is_a_window(cls, window: str | None) -> str | None:
        if window is not None:
            _window_minutes(window)
        return window

    def is_open(self, at: datetime) -> bool:
        """The window includes its start but not its end. A time without a zone is in UTC."""
        if self.window is None:
            return True
        opens, closes = _window_minutes(self.window)
        utc = at.astimezone(UTC) if at.tzinfo else at
        minute = utc.hour * 60 + utc.minute
        return opens <= minute < closes if opens < closes else not closes <= minute < opens


class EntitlementSpec(Spec):
    kind: Literal["entitlement"] = "entitlement"
    name: Name
    quota: Quota = Field(default_factory=Quota)
    profile: Name | None = None
    require: Labels = Field(default_factory=dict)
    lend: Lend | None = None
    opportunistic: bool = False
    share: Name | None = None
    backups: Repository | None = added()
    private: bool = added(False)

    @model_validator(mode="after")
    def _sharing_owns_no_hosts(self) -> Self:
        if self.share is not None:
            refuse(self._sharing_mistakes())
        if self.opportunistic and self.lend:
            refuse([(("lend",), "cannot go with opportunistic: a borrower owns no host to lend")])
        return self

    def _sharing_mistakes(self) -> Iterator[Mistake]:
        if self.share == self.name:
            yield ("share",), "an entitlement cannot share its own hosts: name another"
        for field in ("profile", "lend", "opportunistic"):
            if getattr(self, field):
                yield (
                    (field,),
                    f"cannot go with share: the hosts are {self.share}'s, so set it there",
                )
        if self.quota.hosts is not None:
            yield ("quota", "hosts"), "cannot go with share: give the quota in cpu and memory"


def huge_page_bytes(pages: dict[str, int]) -> int:
    """The memory that a profile's `hugepages` take."""
    return sum(parse_bytes(size) * count for size, count in pages.items())


class CpuSettings(Spec):
    governor: Governor | None = None
    turbo: bool | None = None


class ProfileSpec(Spec):
    kind: Literal["profile"] = "profile"
    name: Name
    sysctls: dict[SysctlName, Line] = Field(default_factory=dict)
    # Page size, such as `2Mi`, to number of pages.
    hugepages: dict[PageSize, Annotated[int, Field(ge=0, lt=2**31)]] = Field(default_factory=dict)
    transparent_hugepages: Literal["always", "madvise", "never"] | None = None
    cpu: CpuSettings = Field(default_factory=CpuSettings)
    filesystem: Literal["btrfs", "xfs", "ext4"] | None = None
    kernel_args: list[KernelArgument] = Field(default_factory=list)

    @model_validator(mode="after")
    def _lists_each_page_size_once(self) -> Self:
        sizes = ((size, parse_bytes(size)) for size in self.hugepages)
        refuse((("hugepages", size), f"is the same as {first}") for size, first in repeats(sizes))
        return self
