"""Links that sign a browser or a terminal in."""

from datetime import datetime
from hashlib import sha256

from pydantic import Field

from ..base import Message, Spec

# A path on this server. Browsers read `//x` and `/\x` as another host.
LOCAL_PATH = r"^/([a-z][A-Za-z0-9/?&=%+._~*-]{0,2000})?$"
# How the link from `tw login` names its terminal: by the hash of the secret that it has made.
TERMINAL_FORM = r"^[0-9a-f]{64}$"


def terminal_code(terminal: str) -> str:
    """What the terminal shows, and the person types in the browser."""
    code = sha256(terminal.encode()).hexdigest().upper()
    return f"{code[:4]}-{code[4:8]}"


class MakeSignInLink(Spec):
    page: str = Field(default="/", pattern=LOCAL_PATH, description="Where it leads.")


class SignInLink(Message):
    # The server gives the path alone, since it cannot know its own public address.
    url: str
    expires_at: datetime


class SingleSignOn(Message):
    # Where a browser begins. It is a path alone unless TW_PUBLIC_URL is set.
    url: str
