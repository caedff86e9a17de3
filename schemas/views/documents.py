"""Checking and planning a file's documents together."""

from typing import Any

from pydantic import Field

from ..base import Message, Spec
from ..plan import DocumentWarning
from ..units import Name
from .common import Id


class DocumentSet(Spec):
    documents: list[dict[str, Any]] = Field(
        min_length=1,
        max_length=1000,
        examples=[[{"kind": "job", "name": "nap", "command": ["sleep", "3600"]}]],
    )
    if_revisions: dict[Name, Id] = Field(
        default_factory=dict, description="Refuse unless these jobs are at these revisions."
    )


class Checked(Message):
    documents: int
    warnings: list[DocumentWarning] = Field(default_factory=list)
