"""The two kinds of model: strict for what people write, tolerant for what programs exchange."""

from copy import copy
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Spec(BaseModel):
    """Part of a document that a person wrote. An unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def document(self) -> dict[str, Any]:
        """JSON that validates back to an equal model."""
        return self.model_dump(mode="json", exclude_none=True)

    def to_apply(self) -> dict[str, Any]:
        """The document to send or store. It leaves out any default that a host decides."""
        return self.document()


def added(default: Any = None, **limits: Any) -> Any:
    """A field that release 0.1.0 lacks. It is written out only if it differs from its default.

    Older agents and clients refuse unknown keys, and can so still read a spec that does not use it.
    """
    if isinstance(default, list | dict):
        limits["default_factory"] = lambda: copy(default)
    else:
        limits["default"] = default
    return Field(exclude_if=lambda value: value == default, **limits)


class Message(BaseModel):
    """Sent between processes. Unknown keys are ignored, so that releases can overlap."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, defer_build=True)
