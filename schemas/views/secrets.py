"""Secrets. No reply contains a secret's value."""

from datetime import datetime

from pydantic import Field

from ..base import Message, Spec
from ..messages.rollout import Submission


class SetSecret(Spec):
    value: str = Field(min_length=1, repr=False)


class SecretView(Message):
    entitlement: str
    name: str
    version: int
    author: str
    updated_at: datetime


class SecretSet(SecretView):
    # Rollouts of the jobs that use the secret. Setting the same value again starts none.
    rollouts: list[Submission]
