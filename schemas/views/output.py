"""Logs, and commands that run inside a task."""

import base64

from pydantic import Field

from ..base import Message, Spec
from ..messages.relay import Stream
from ..units import Text, Timeout

MAX_STDIN_BYTES = 1024**2


class Output(Message):
    """One line of a streamed reply. Empty lines between them keep the connection alive."""

    task: int
    attempt: int
    stream: Stream = "stdout"
    data: str = Field(default="", description="Base64. It may end in the middle of a line.")
    mark: str | None = Field(
        default=None, description="Between two runs, with no data: when and why the earlier ended."
    )
    done: bool = Field(default=False, description="Set on the last one of an attempt.")
    exit_code: int | None = None
    error: str | None = None

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.data)

    @property
    def shown(self) -> bytes:
        """The content, or a line that shows a reader the mark between two runs."""
        return f"--- {self.mark} ---\n".encode() if self.mark else self.content


class RunCommand(Spec):
    command: list[Text] = Field(min_length=1, max_length=10_000)
    stdin: str = Field(
        default="",
        description="Base64.",
        pattern="^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
        max_length=MAX_STDIN_BYTES * 4 // 3 + 4,
    )
    timeout: Timeout | None = None
