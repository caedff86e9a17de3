"""What an agent and the server say. Every HTTP call is a POST with the host's bearer token.

Heartbeats and endpoints go over the connection that `agent_socket.py` describes.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, model_validator

from ..access import may_see
from ..base import Message, added
from ..errors import Conflict
from ..inventory import HostFacts
from ..parts import MOST_PARTS_OF_A_KIND, PartStatus
from ..task import TaskSpec
from ..units import Name, Text
from .host_steps import Attempts, Digest, Leftover

PROTOCOL = 1
MOST_DESCRIPTIONS = 8

ENROL_PATH = "/api/v1/agent/enrol"  # Enrolment -> Enrolled; 409 if another agent has the name
JOIN_PATH = "/api/v1/agent/join"  # Join -> Joined, with a join token; 409 if the name is taken
LAUNCHES_PATH = "/api/v1/agent/launches"  # LaunchRequest -> Launches
# Only agents of release 0.1.0 use these two.
HEARTBEAT_PATH = "/api/v1/agent/heartbeat"  # Heartbeat -> HeartbeatReply
ENDPOINTS_PATH = "/api/v1/agent/endpoints"  # EndpointsWatch -> EndpointsUpdate; blocks up to 30 s

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=0, lt=2**63)]
# What a task's reloadable files are made from. `planning/gate/inputs.py` makes it.
FilesVersion = Annotated[
    dict[Annotated[Text, Field(max_length=100)], Annotated[Text, Field(max_length=100)]],
    Field(max_length=4096),
]
# The key that changes only with a new revision.
SPEC_KEY = "spec"
_SentSpec = Annotated[TaskSpec, PlainSerializer(TaskSpec.to_apply, when_used="json")]

# preparing: being set up, or waiting for the slot's older attempt to exit.
# backoff: crashed or could not start; the agent will try again. Never for batch tasks.
# exited: final. No process of this or an older attempt of the slot is left, and none will start.
AttemptState = Literal["preparing", "running", "backoff", "stopping", "exited"]


class Join(Message):
    host: Name
    # The agent generates and saves it first, so it can safely retry if the reply is lost.
    token: str = Field(repr=False)


class Joined(Message):
    host: str


class _Versioned(Message):
    protocol: int = Field(default_factory=lambda: PROTOCOL)

    @model_validator(mode="before")
    @classmethod
    def _speaks_our_protocol(cls, data: Any) -> Any:
        """Before the other fields, which another protocol may shape differently."""
        theirs = data.get("protocol") if isinstance(data, dict) else None
        if isinstance(theirs, int) and theirs != PROTOCOL:
            older = "agent" if theirs < PROTOCOL else "server"
            raise Conflict(
                f"the agent speaks protocol {theirs} and the server {PROTOCOL}: upgrade the {older}"
            )
        return data


class Enrolment(_Versioned):
    version: Text = Field(max_length=100)
    # Made once and kept in the agent's folder. It tells two agents with one name apart.
    agent_id: Text = Field(max_length=100)
    facts: HostFacts
    drivers: list[Literal["process", "container"]]
    actions: list[Name] = Field(default_factory=list)
    # See `schemas/features.py`. Agents of 0.1.0 report none.
    features: list[Name] = Field(default_factory=list, max_length=256)


class BrokerAddress(Message):
    # It changes when the broker is restarted.
    id: str
    url: str
    # Empty if it serves every data center alike.
    datacenter: str = ""


class Enrolled(Message):
    heartbeat_interval: float
    # Ports on the server's own machine, for agents that were not told the gateway's address.
    gateway_port: int
    temporal_namespace: str
    datacenter: str = ""
    # Those that run apart from the servers. None from a server of 0.1.0, which has no broker.
    brokers: list[BrokerAddress] | None = None


class AttemptName(Message):
    job: Name
    index: Int32
    generation: Int64


class Description(AttemptName):
    """The part of a `Launch` that is needed to adopt an attempt which the database has lost."""

    spec: _SentSpec
    job_fields: dict[str, Any] = Field(default_factory=dict)
    image_digest: Digest | None = None
    other_digests: dict[Text, Digest] = Field(default_factory=dict, max_length=64)
    ports: dict[Name, Annotated[int, Field(ge=1, le=65535)]] = Field(default_factory=dict)
    gpus: list[Int32] = Field(default_factory=list)
    volume_id: Int64 = 0
    replacement: bool = False
    joining: bool = False


class AttemptReport(AttemptName):
    # Grows with every change, also across restarts of the agent: a late report is dropped.
    serial: Int64
    state: AttemptState
    # Running, and passing its health check if it has one.
    healthy: bool = False
    pid: Int32 | None = None
    # Starts after a crash, within this attempt.
    restarts: Int32 = 0
    # Of the last exit; 128 + N for signal N.
    exit_code: Int32 | None = None
    # Seconds since the current run started, as of this heartbeat. None while nothing runs.
    uptime: float | None = Field(default=None, ge=0, lt=2**32)
    # How many seconds the last run that has ended lasted.
    last_run_seconds: float | None = Field(default=None, ge=0, lt=2**32)
    # The last try to start it failed or was refused, and `reason` says why.
    cannot_start: bool = False
    # The set-up step under way, or why the task is not healthy, in a sentence.
    reason: Text = Field(default="", max_length=2000)
    # Names of ports that something else holds. The attempt has exited without starting.
    ports_in_use: list[Name] = Field(default_factory=list)
    # Its init steps and sidecars, from when the first of them starts.
    parts: list[PartStatus] = added([], max_length=2 * MOST_PARTS_OF_A_KIND)
    # The `Launch.files_version` that the agent has, and the one that the task uses.
    received: FilesVersion = added({})
    loaded: FilesVersion = added({})
    # Why the task does not use the files that the agent has.
    reload_error: Text = added("", max_length=2000)


class TaskUsage(Message):
    job: Name
    index: Int32
    cpu_milli: Int32
    memory: Int64


class OomKills(Message):
    """How many processes of the task's newest attempt the kernel has killed for lack of memory."""

    job: Name
    index: Int32
    count: Int32


class Usage(Message):
    cpu_milli: Int32 = 0
    memory: Int64 = 0
    network_bytes_per_second: Int64 = 0
    tasks: list[TaskUsage] = Field(default_factory=list)
    # Of the tasks that have had any, also while they do not run. None from agents of 0.1.0.
    oom_kills: list[OomKills] | None = None


class Heartbeat(_Versioned):
    """Sent every interval, and at once on any change."""

    host: Name
    agent_id: Text
    boot_id: Text = Field(max_length=100)
    # With `full`, every attempt that is not torn down; otherwise those that changed since the
    # last heartbeat that was answered. Full after a start, a failed heartbeat, or when asked.
    full: bool = False
    # Comparable with `AttemptReport.serial`, so that a delayed heartbeat cannot end later attempts.
    serial: Int64 = 2**63 - 1
    attempts: list[AttemptReport] = Field(default_factory=list)
    # At most once per interval.
    usage: Usage | None = None
    # Set while the applied profile has drifted and cannot be put back.
    profile_fault: Text | None = Field(default=None, max_length=2000)
    # With `full`: the newest generation in any command. The server detects a restore from it.
    newest_order: AttemptName | None = None
    # Those that the last reply asked for.
    descriptions: list[Description] = Field(default_factory=list, max_length=MOST_DESCRIPTIONS)


class HeartbeatReply(Message):
    interval: float
    send_full: bool = False
    # Superseded while the host was away. The reply to a full heartbeat has them all, other than
    # those of the `unconfirmed` jobs, whose database is down.
    tear_down: list[Leftover] = Field(default_factory=list)
    unconfirmed: list[str] = Field(default_factory=list)
    # Attempts that the database has no record of.
    describe: list[AttemptName] = Field(default_factory=list)


class Peer(Message):
    index: int
    host: str
    address: str
    ports: dict[str, int]


class ReferencedJob(Message):
    """`address` and `ports` are those of the job's lowest placed slot."""

    address: str
    ports: dict[str, int]
    tasks: list[Peer]


class LaunchRequest(Attempts):
    host: Name
    agent_id: Text


class Launch(Message):
    """All that an agent needs to run one attempt. Only a reload replaces it."""

    job: str
    index: int
    generation: int
    revision: int
    spec: _SentSpec
    # The rest of the job's spec. The agent only keeps it, for a `Description`.
    job_fields: dict[str, Any] = Field(default_factory=dict)
    # Of the first of `spec.images`, and of the others by name.
    image_digest: str | None = None
    other_digests: dict[str, str] = Field(default_factory=dict)
    host: str
    address: str
    ports: dict[str, int] = Field(default_factory=dict)
    # Positions in the host's list of GPUs.
    gpus: list[int] = Field(default_factory=list)
    # Names the slot's volumes on this host. A new id means new, empty volumes.
    volume_id: int = 0
    # The slot ran elsewhere before, and starts here without its data.
    replacement: bool = False
    # A replacement, or a slot added to a job that was running already.
    joining: bool = False
    # Filled only where the spec's templates and references use them.
    tasks: list[Peer] = Field(default_factory=list)
    jobs: dict[str, ReferencedJob] = Field(default_factory=dict)
    healthy: dict[str, list[Peer]] = Field(default_factory=dict)
    secrets: dict[str, str] = Field(default_factory=dict, repr=False)
    # Empty if the task has no reloadable file.
    files_version: FilesVersion = Field(default_factory=dict)


class Launches(Message):
    """Leaves out any attempt that is no longer meant to run on this host."""

    launches: list[Launch]


class Endpoints(Message):
    job: str
    # Changes whenever the list does.
    version: str
    endpoints: list[Peer]
    # The job's entitlement, if that is private.
    private_to: str | None = added()

    def seen_by(self, entitlements: Collection[str]) -> "Endpoints":
        """To other entitlements, a private entitlement's job has no tasks."""
        if may_see(entitlements, self.private_to):
            return self
        return Endpoints(job=self.job, version="private", endpoints=[])


class Member(Message):
    """A placed task, as tasks with `network: private` reach it."""

    index: int
    address: str
    # Pairs of the port inside the task and the port on its host.
    ports: list[tuple[int, int]]
    # It is in discovery.
    healthy: bool


class NamedJob(Message):
    job: str
    # Changes whenever another field does.
    version: str
    aliases: list[str]
    # Each index below this has a name, also while it has no task.
    count: int
    members: list[Member]


class KnownNames(Message):
    # None until the agent has had an answer about this entitlement.
    private: bool | None = None
    # Job to the version that the agent has.
    jobs: dict[Name, Text] = Field(default_factory=dict)


class NamesUpdate(Message):
    entitlement: str
    private: bool
    changed: list[NamedJob]
    removed: list[str]


class EndpointsWatch(Message):
    host: Name
    # Job to the version that the agent has, or "".
    known: dict[Name, Text]


class EndpointsUpdate(Message):
    changed: list[Endpoints]
