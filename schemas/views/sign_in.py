"""Links that sign a browser in."""

from datetime import datetime

from pydantic import Field

from ..base import Message, Spec

# A path on this server. Browsers read `//x` and `/\x` as another host.
LOCAL_PATH = r"^/([a-z][A-Za-z0-9/?&=%+._~*-]{0,2000})?$"


class MakeSignInLink(Spec):
    page: str = Field(default="/", pattern=LOCAL_PATH, description="Where it leads.")


class SignInLink(Message):
    # The server gives the path alone, since it cannot know its own public address.
    url: str
    expires_at: datetime
