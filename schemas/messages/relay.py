"""Questions for an agent (logs, exec, probes). Its broker passes them on: hosts open no port."""

from typing import Annotated, Literal

from pydantic import Field

from ..base import Message
from ..units import Name, Text
from .streams import Action

# Only agents of release 0.1.0 use these two.
POLL_PATH = "/api/v1/agent/relay/poll"  # Poll -> Questions; blocks up to 30 s
ANSWER_PATH = "/api/v1/agent/relay/answer"  # Answer -> Heard

MAX_CHUNK_BYTES = 256 * 1024
# An agent keeps each task's usage for this long, with one sample for each step.
HISTORY_SECONDS, HISTORY_STEP_SECONDS = 3600, 10

Stream = Literal["stdout", "stderr"]


class _AboutAttempt(Message):
    job: str
    index: int
    generation: int


class ReadLogs(_AboutAttempt):
    """Answered with the log's last `tail` lines, then with new output if `follow` is set."""

    kind: Literal["logs"] = "logs"
    tail: int | None = None
    follow: bool = False
    stream: Stream | None = None
    # Read only the last run that ended and was to be restarted. Agents of 0.1.0 ignore this.
    previous: bool = False
    # An init step or a sidecar, in place of the main process.
    part: Name | None = None


class Exec(_AboutAttempt):
    """Runs a command inside the task, as its user and with its environment."""

    kind: Literal["exec"] = "exec"
    command: list[str]
    stdin: str = ""  # base64
    timeout: float | None = None
    # Replace `${...}` in the command, as in the task's own.
    substitute: bool = False


class HttpProbe(_AboutAttempt):
    """One request to a named port of the task. `code` is the HTTP status; no redirects."""

    kind: Literal["http"] = "http"
    port: str
    path: str
    method: Literal["GET", "POST"] = "GET"
    body: str = ""
    timeout: float = 5.0


class LookUpImage(Message):
    """Answered with the digest that the image's tag points at now. Nothing is downloaded."""

    kind: Literal["image"] = "image"
    job: str
    image: str


class OpenStream(_AboutAttempt):
    """Answered once the agent has connected to the server that asks. See `streams.py`."""

    kind: Literal["stream"] = "stream"
    stream: str
    # That server's own URL, if it knows one.
    server: str = ""
    action: Action


class ReadUsage(_AboutAttempt):
    """Answered with `UsageSamples` as JSON."""

    kind: Literal["usage"] = "usage"


class UsageSample(Message):
    # In seconds, so that the host's clock need not be right.
    age: float = Field(ge=0, le=2 * HISTORY_SECONDS)
    cpu_milli: int
    memory: int


class UsageSamples(Message):
    samples: list[UsageSample]


Ask = Annotated[
    ReadLogs | Exec | HttpProbe | LookUpImage | OpenStream | ReadUsage, Field(discriminator="kind")
]


class Question(Message):
    id: str
    ask: Ask


class Poll(Message):
    host: Name


class Questions(Message):
    questions: list[Question]


class Chunk(Message):
    stream: Stream = "stdout"
    data: Text  # base64
    # Set, with no data, between two runs of an attempt. It says when and why the earlier one ended.
    mark: Text | None = None


class Answer(Message):
    """Sent in order, one at a time. An empty one at least every 5 s says "still working"."""

    host: Name
    id: Text = Field(max_length=100)
    # Counts from 1, so that one which is sent again through another broker is not taken twice.
    number: int | None = None
    chunks: list[Chunk] = Field(default_factory=list)
    done: bool = False
    code: int | None = None
    error: Text | None = None


class Heard(Message):
    # False once the asker has gone: stop following, or kill the command.
    wanted: bool
