"""What all parts of the API have in common."""

from typing import Annotated

from pydantic import Field

from ..base import Message

API_ROOT = "/api/v1"
# Sent when a list has more pages. Pass its value as the next request's `after`.
NEXT_HEADER = "TW-Next"
# The shards that a reply leaves out, because their databases are down.
MISSING_HEADER = "TW-Missing-Shards"
DEFAULT_PAGE, MAX_PAGE = 1000, 10_000

Index = Annotated[int, Field(ge=0, lt=2**31)]
Id = Annotated[int, Field(ge=0, lt=2**63)]


class Problem(Message):
    code: str
    message: str


class Error(Message):
    error: Problem


class Deleted(Message):
    kind: str
    name: str
