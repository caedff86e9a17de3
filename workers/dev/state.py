"""A dev stack's options, and the state that it keeps from one start to the next."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from ...host.files import write_atomically
from ...schemas.base import Message
from ...schemas.errors import BadInput
from ...schemas.inventory import HostFacts


class HostNetwork(Message):
    address: str
    # The network namespace's file, such as /run/netns/NAME.
    namespace: Path


class Network(Message):
    """Puts agents in network namespaces that someone else has made, to test partitions."""

    # Where the servers listen: an address of this machine that every namespace reaches.
    address: str
    hosts: dict[str, HostNetwork]


@dataclass(frozen=True)
class Options:
    """None means the value from the folder's last run, or else the default."""

    folder: Path
    hosts: int | None = None
    simulated: int | None = None
    fleet: Path | None = None
    shards: int | None = None
    servers: int | None = None
    network: Path | None = None
    separate_stores: bool = False
    brokers: int | None = None


class State(Message):
    database_password: str = Field(default_factory=lambda: secrets.token_hex(16))
    secret_key: str = Field(default_factory=lambda: secrets.token_hex(32))
    admin_token: str | None = None
    host_tokens: dict[str, str] = Field(default_factory=dict)
    ports: dict[str, int] = Field(default_factory=dict)
    subnet: int | None = None
    shards: int = 1
    most_shards: int = 1
    # Whether a new shard gets a PostgreSQL and a Temporal of its own, and the shards that did.
    separate_stores: bool = False
    shards_with_stores: list[str] = Field(default_factory=list)
    servers: int = 1
    brokers: int = 0
    # The hosts that need a process. Inventory-only hosts are only in the database.
    hosts: list[HostFacts] | None = None

    def set_shards(self, count: int) -> None:
        """A shard that has run before keeps the stores that hold its data."""
        known = max(self.shards, self.most_shards)
        if self.separate_stores:
            self.shards_with_stores += [f"shard-{n}" for n in range(known + 1, count + 1)]
        self.shards, self.most_shards = count, max(known, count)

    def take_keys(self, env: Mapping[str, str]) -> dict[str, str]:
        """Follows a change of this stack's key, and returns the settings that it needs."""
        new, old = env.get("TW_SECRET_KEY"), env.get("TW_OLD_SECRET_KEY")
        if not (new and old and self.secret_key in (new, old)):
            return {}
        self.secret_key = new
        return {"TW_OLD_SECRET_KEY": old}

    @classmethod
    def load(cls, folder: Path) -> "State":
        try:
            return cls.model_validate_json((folder / "state.json").read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            raise BadInput(
                f"{folder / 'state.json'} is not a dev stack's state: use another --dir"
            ) from None

    def save(self, folder: Path) -> None:
        write_atomically(folder / "state.json", self.model_dump_json(exclude_none=True).encode())
