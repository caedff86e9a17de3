"""The API's models for shards, and for moves between them."""

from datetime import datetime

from ..base import Message, Spec
from ..units import Name


class ShardView(Message):
    name: str
    alive: bool
    seen_at: datetime
    # Those that are alive, and their releases.
    processes: int
    versions: list[str]
    entitlements: int
    jobs: int
    hosts: int
    # What a new entitlement's shard is chosen by.
    load: int


class MoveTo(Spec):
    shard: Name


class MoveView(Message):
    entitlement: str
    # Those that share its hosts, and so go with it.
    sharers: list[str]
    source: str | None
    target: str
    author: str
    # What it waits for. Empty once it is over.
    waiting: str
    started_at: datetime
    ended_at: datetime | None
