"""The messages between `JobControl` and its activities."""

from pydantic import AliasChoices, Field

from ..base import Message
from ..taskcontrol import Request, Response
from .host_steps import AttemptId, FetchedImage, FetchImage, Leftover

RUN_ROUND = "RunRound"
ALLOCATE = "Allocate"
BUILTIN_TASK_CONTROL = "BuiltinTaskControl"


class Fetch(Message):
    host: str
    revision: int
    request: FetchImage


class Fetched(Message):
    host: str
    revision: int
    result: FetchedImage
    # False if the error is that the host did not answer.
    answered: bool = True


class Start(Message):
    host: str
    attempts: list[AttemptId]
    containers: bool


class Reload(Message):
    host: str
    attempts: list[AttemptId]


class Stop(Message):
    host: str
    attempts: list[AttemptId]
    kill_after: float | None = None


class Cleanup(Message):
    host: str
    leftovers: list[Leftover]


class Offer(Message):
    request: Request
    # None for a built-in controller.
    queue: str | None
    timeout: float


class Answer(Message):
    sequence: int
    response: Response | None = None
    # Why there is no response, as the end of a sentence about the controller.
    fault: str = ""


class Results(Message):
    """What has come back since the last round."""

    answer: Answer | None = None
    fetched: list[Fetched] = Field(default_factory=list)
    cleaned: list[Cleanup] = Field(default_factory=list)
    # Hosts to which a command may not have got through.
    unreached: list[str] = Field(default_factory=list)
    # For those hosts: the error that one answered with, or else why there was no answer.
    refusals: dict[str, str] = Field(default_factory=dict)
    silences: dict[str, str] = Field(default_factory=dict)


class JobControlInput(Message):
    job: str
    shard: str = ""
    shard_epoch: int = 0
    # Rounds are local activities. False in the runs that release 0.1.0 began, which must replay.
    local_rounds: bool = False
    # Release 0.1.0 called this `news`.
    results: Results = Field(
        default_factory=Results, validation_alias=AliasChoices("results", "news")
    )


class RoundInput(JobControlInput):
    # A call to the controller is in flight.
    calling: bool = False
    # Hosts that are fetching an image, and hosts with any other command in flight.
    fetching: list[str] = Field(default_factory=list)
    busy: list[str] = Field(default_factory=list)
    # Earlier rounds' commands may have been lost with an earlier run or attempt.
    resend: bool = False
    # The allocator has run just before this round.
    allocated: bool = False


class Shard(Message):
    name: str
    epoch: int


class RoundResult(Message):
    # The job has moved to this shard, and nothing else was done.
    moved_to: Shard | None = None
    allocate: bool = False
    offer: Offer | None = None
    fetches: list[Fetch] = Field(default_factory=list)
    starts: list[Start] = Field(default_factory=list)
    reloads: list[Reload] = Field(default_factory=list)
    stops: list[Stop] = Field(default_factory=list)
    cleanups: list[Cleanup] = Field(default_factory=list)
    # Some commands had to wait for those in flight.
    held_back: bool = False
    # Seconds until the next round, if nothing happens sooner. None: the job is idle.
    again: float | None = None
    history_limit: int | None = None
    # The job's status in a sentence, for Temporal's UI.
    details: str = ""

    def hosts(self) -> set[str]:
        """Those that get an activity."""
        commands: list[Fetch | Start | Reload | Stop | Cleanup]
        commands = [*self.fetches, *self.starts, *self.reloads, *self.stops, *self.cleanups]
        return {each.host for each in commands}
