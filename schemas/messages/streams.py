"""Streams: terminals, standard input and copies, between a client and a command on a host.

A client opens a WebSocket to any server and sends a `StreamRequest`. The server asks the task's
agent, through the relay, to open a second WebSocket to it, and then passes frames between the two.
`formats/stream.py` reads and writes the frames.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..base import Message
from ..errors import Conflict, Refusal
from ..units import Name, Text, Timeout

CLIENT_PATH = "/api/v1/streams"
# The stream's id follows. A server that does not hold that stream answers 404.
AGENT_PATH = "/api/v1/agent/streams/"

# The server pings both ends this often, which also keeps proxies from closing an idle stream.
PING_SECONDS = 5.0
# An end that has heard nothing for this long gives up.
SILENCE_SECONDS = 60.0


class NoStream(Conflict):
    """No stream can reach the task, and nothing was started. A plain `exec` may still work."""

    code = "no_stream"


class WindowSize(Message):
    rows: int = Field(default=24, ge=0, lt=2**16)
    columns: int = Field(default=80, ge=0, lt=2**16)


class Terminal(WindowSize):
    # The value of TERM.
    term: Text = Field(default="xterm", max_length=100)


class Run(Message):
    """`exec` runs the command in the task, and `debug` in a fresh copy of the task."""

    kind: Literal["exec", "debug"] = "exec"
    command: list[Text] = Field(min_length=1, max_length=10_000)
    terminal: Terminal | None = None
    timeout: Timeout | None = None


class Copy(Message):
    """An upload takes a `formats/archive.py` archive as its input. A download prints one."""

    kind: Literal["upload", "download"]
    # In the task.
    path: Text = Field(min_length=1, max_length=4096)
    # For an upload: the name that the copy gets if `path` is a folder.
    name: Text = Field(default=".", min_length=1, max_length=255)

    @model_validator(mode="after")
    def _name_is_one_step(self) -> Self:
        if "/" in self.name or self.name == "..":
            raise ValueError(f"{self.name!r} is not the name of a file")
        return self


Action = Annotated[Run | Copy, Field(discriminator="kind")]


class StreamRequest(Message):
    job: Name
    task: int = Field(ge=0, lt=2**31)
    action: Action


class Control(Message):
    """A text frame. Each has one field set, or `error` with its `code`."""

    # From the server, before anything else: the agent has connected.
    connected: bool = False
    # From either end: it has used this many more bytes, so the other may send as many again.
    taken: int = Field(default=0, ge=0)

    # From the client.
    end_of_input: bool = False
    resize: WindowSize | None = None

    # The last frame to the client has one of these.
    exit_code: int | None = None
    error: str | None = None
    # The `code` of the error's class in `schemas/errors.py`.
    code: str = Refusal.code

    def encode(self) -> str:
        return self.model_dump_json(exclude_defaults=True)
