"""The tokens that `tw login` has saved, one for each server, in a file that only its user reads."""

import os
import tempfile
from pathlib import Path

from pydantic import Field, RootModel, ValidationError

from ...schemas.base import Message
from ...schemas.errors import BadInput


class Login(Message):
    # One address, or several separated by commas.
    url: str
    token: str = Field(repr=False)
    ca_file: Path | None = None

    def is_for(self, url: str) -> bool:
        """A token must never go to an address for which it was not saved."""
        return _addresses(url) <= _addresses(self.url)


def _addresses(url: str) -> set[str]:
    return {each.strip().rstrip("/") for each in url.strip(", ").split(",")}


def path() -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (config if config.is_absolute() else Path.home() / ".config") / "opentwine/logins.json"


def read() -> list[Login]:
    """The latest comes first."""
    try:
        text = path().read_bytes()
    except OSError:
        return []
    try:
        return RootModel[list[Login]].model_validate_json(text).root
    except ValidationError:
        raise BadInput(f"{path()} is damaged: delete it, and run `tw login`") from None


def find(url: str | None) -> Login | None:
    """Without an address, the latest."""
    return next((each for each in read() if not url or each.is_for(url)), None)


def save(login: Login) -> None:
    _write([login, *(each for each in read() if not login.is_for(each.url))])


def forget(login: Login) -> None:
    _write([each for each in read() if each != login])


def _write(logins: list[Login]) -> None:
    try:
        path().parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path().parent, delete=False) as file:
            file.write(RootModel[list[Login]](logins).model_dump_json(indent=2))
        os.replace(file.name, path())
    except OSError as error:
        raise BadInput(f"{path()} cannot be written: {error.strerror}") from None
