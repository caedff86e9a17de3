"""What a broker can be asked about the hosts that it hears. It answers from memory."""

from typing import Annotated, Literal

from pydantic import Field

from ..base import Message
from .agent_api import Usage

# For each host, the job and the index of some of its tasks.
TasksByHost = dict[str, list[tuple[str, int]]]


class ReadHosts(Message):
    kind: Literal["hosts"] = "hosts"
    # None for every host.
    hosts: list[str] | None = None
    # Whether the usage should list each task.
    tasks: bool = False


class SumJobs(Message):
    kind: Literal["jobs"] = "jobs"
    # None for every task.
    tasks: TasksByHost | None = None


LiveQuery = Annotated[ReadHosts | SumJobs, Field(discriminator="kind")]


class LiveHost(Message):
    # Seconds since its last heartbeat.
    age: float
    usage: Usage | None = None


class JobUsage(Message):
    """Sums over the `tasks` tasks of a job that were measured."""

    tasks: int = 0
    cpu_milli: int = 0
    memory: int = 0

    def add(self, tasks: int, cpu_milli: int, memory: int) -> None:
        self.tasks += tasks
        self.cpu_milli += cpu_milli
        self.memory += memory


class LiveData(Message):
    hosts: dict[str, LiveHost] = Field(default_factory=dict)
    jobs: dict[str, JobUsage] = Field(default_factory=dict)


class LiveQuestion(Message):
    id: str
    query: LiveQuery
