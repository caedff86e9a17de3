"""Reading the control plane's settings."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_settings import SettingsError

from ..schemas.errors import BadInput
from ..schemas.settings import DatabaseSettings, Settings

Kind = TypeVar("Kind", bound=DatabaseSettings)


def read_settings(**fixed: Any) -> Settings:
    return _read(Settings, fixed)


def read_shard_databases() -> dict[str, str]:
    return _read(DatabaseSettings, {"database_url": ""}).shard_databases


def _read(kind: type[Kind], fixed: dict[str, Any]) -> Kind:
    try:
        return kind(**fixed)
    except SettingsError as error:
        name = next(name for name in kind.model_fields if f'"{name}"' in str(error))
        raise BadInput(f"TW_{name.upper()} is not JSON: {error.__cause__}") from None
    except ValidationError as error:
        problems = (
            "".join(f"TW_{str(name).upper()}: " for name in each["loc"][:1])
            + "".join(f"{key}: " for key in each["loc"][1:])
            + each["msg"].removeprefix("Value error, ")
            for each in error.errors()
        )
        raise BadInput("; ".join(problems)) from None
