"""Reading the control plane's settings."""

from typing import Any

from pydantic import ValidationError

from ..schemas.errors import BadInput
from ..schemas.settings import Settings


def read_settings(**fixed: Any) -> Settings:
    try:
        return Settings(**fixed)
    except ValidationError as error:
        problems = (
            "".join(f"TW_{str(name).upper()}: " for name in each["loc"][:1])
            + each["msg"].removeprefix("Value error, ")
            for each in error.errors()
        )
        raise BadInput("; ".join(problems)) from None
