"""The two kinds of model: strict for what people write, tolerant for what programs exchange."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Spec(BaseModel):
    """Part of a document that a person wrote. An unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def document(self) -> dict[str, Any]:
        """JSON that validates back to an equal model."""
        return self.model_dump(mode="json", exclude_none=True)


class Message(BaseModel):
    """Sent between processes. Unknown keys are ignored, so that releases can overlap."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, defer_build=True)
