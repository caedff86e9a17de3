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
