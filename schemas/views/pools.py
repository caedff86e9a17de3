"""Entitlements and profiles."""

from typing import Any

from ..base import Message


class EntitlementView(Message):
    """`cpu_used` is in thousandths of a core, `memory_used` in bytes."""

    name: str
    # Whose hosts it runs on: its own name, or the one that it shares.
    pool: str
    profile: str | None
    opportunistic: bool
    # As its document has it. A limit that is missing does not apply.
    quota: dict[str, Any]
    hosts_used: int
    cpu_used: int
    memory_used: int
    jobs: int
    shard: str | None


class EntitlementStatus(EntitlementView):
    # Of its own hosts, those that are idle and on offer, and those that others have.
    hosts_offered: int
    hosts_lent: int
    hosts_borrowed: int
    jobs_waiting: int
    spec: dict[str, Any]


class ProfileView(Message):
    name: str
    version: int
    entitlements: list[str]
    spec: dict[str, Any]


class ProfileStatus(ProfileView):
    # Hosts that have it, and those among them that have an earlier version.
    hosts: int
    hosts_outdated: int
