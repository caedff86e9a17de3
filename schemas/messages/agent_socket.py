"""What an agent and its broker say over their WebSocket.

A text frame holds a `FromAgent` or a `FromBroker`. The first must be a full heartbeat.

A binary frame from the agent is a heartbeat that reports no change. It holds the host's `Usage`,
or nothing, and the broker does not parse it until someone asks. The broker answers it with an empty
binary frame, or with a `FromBroker` if it has something to say.
"""

from pydantic import Field

from ..base import Message
from ..units import Name, Text
from .agent_api import BrokerAddress, Endpoints, Heartbeat, HeartbeatReply, KnownNames, NamesUpdate
from .relay import Answer, Question

SOCKET_PATH = "/api/v1/agent/socket"


class _Frame(Message):
    def encode(self) -> bytes:
        """Leaves out the parts that the frame does not carry."""
        return self.model_dump_json(include=self.model_fields_set).encode()


class FromAgent(_Frame):
    # Numbers a heartbeat or an answer, for the broker's reply.
    call: int | None = None
    heartbeat: Heartbeat | None = None
    answer: Answer | None = None
    # The jobs whose endpoints the agent wants, each with the version that it has, or "".
    # It replaces the previous list.
    watch: dict[Name, Text] | None = None
    # For each entitlement that has a task with `network: private` on this host. The broker sends
    # `names` once, when some differ from these. It replaces the previous request.
    known_names: dict[Name, KnownNames] | None = None


class WakeUp(Message):
    """An activity is on its way to the host's queue."""

    # The Temporal namespace to poll, through the gateway.
    route: str
    # The worker may stop once it has had no wake-up and no activity for this many seconds.
    idle_timeout: float


class Directions(Message):
    """Where else the agent can connect, and when. Sent again whenever it changes."""

    brokers: list[BrokerAddress] = Field(default_factory=list)
    # Leave a broker that has not answered a heartbeat for this many seconds.
    timeout: float = 4.0
    # Wait a random time, up to this many seconds, before turning to another broker.
    spread: float = 0.0


class Failure(Message):
    message: str
    # Another broker, or a later try, may succeed.
    temporary: bool


class FromBroker(_Frame):
    call: int | None = None
    failure: Failure | None = None
    reply: HeartbeatReply | None = None
    # For an answer: False once the asker has gone.
    wanted: bool | None = None

    send_full: bool = False
    directions: Directions | None = None
    wake_up: WakeUp | None = None
    question: Question | None = None
    endpoints: Endpoints | None = None
    names: list[NamesUpdate] | None = None
