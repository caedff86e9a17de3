"""Checking and planning a file's documents together."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import Field

from ..base import Message, Spec
from ..errors import BadInput
from ..units import Name
from .common import Id

if TYPE_CHECKING:
    from ..documents import Document

_Document = TypeVar("_Document", bound="Document")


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


def in_apply_order(documents: Iterable[_Document], kinds: Iterable[str]) -> list[_Document]:
    """By kind, and an entitlement that shares after those whose hosts it may use."""
    ranks = {kind: rank for rank, kind in enumerate(kinds)}
    listed = list(documents)
    for each in listed:
        if each.kind not in ranks:
            raise BadInput(f"{each.kind} {each.name}: this release cannot apply a {each.kind}")
    return sorted(listed, key=lambda each: (ranks[each.kind], bool(getattr(each, "share", None))))
