"""Secrets. No reply contains a secret's value."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from ..base import Message, Spec
from ..messages.rollout import Submission
from ..units import Name


class SetSecret(Spec):
    value: str = Field(min_length=1, repr=False)


class SetSecrets(Spec):
    values: dict[Name, Annotated[str, Field(min_length=1)]] = Field(
        min_length=1, max_length=64, repr=False
    )


class SecretView(Message):
    entitlement: str
    name: str
    version: int
    author: str
    updated_at: datetime


class SecretSet(SecretView):
    # Rollouts of the jobs that use the secret. Setting the same value again starts none.
    rollouts: list[Submission]


class SecretsSet(Message):
    secrets: list[SecretView]
    # One for each job that uses any secret whose value has changed.
    rollouts: list[Submission]


class Rekeyed(Message):
    # The fingerprint of the key in use.
    key: str
    # Whether the server has TW_OLD_SECRET_KEY.
    has_old_key: bool
    # How many values were encrypted again.
    encrypted: int = 0
    # Whether values may be left. Until this is false, `unreadable` is incomplete.
    more: bool = False
    # The values that neither key decrypts.
    unreadable: list[str] = Field(default_factory=list)
    # The shards whose database is down, and so still needs the old key.
    unavailable: list[str] = Field(default_factory=list)
