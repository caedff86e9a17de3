"""Reading the control plane's settings."""

from pydantic import ValidationError

from ..schemas.errors import BadInput
from ..schemas.settings import Settings


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problems = (
            f"TW_{str(each['loc'][0]).upper()}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
        raise BadInput("; ".join(problems)) from None
