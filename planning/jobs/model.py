"""What a command is given, and what it returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

from ...schemas.access import Caller
from ..gate.changes import JobChanges
from ..gate.state import JobState
from ..records import Rollout

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Entitlement:
    pool: str
    # It runs on lent hosts.
    borrows: bool = False
    # The versions that exist of each of its secrets.
    secrets: Mapping[str, Collection[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Prerequisite:
    """A job that another's `after` names."""

    entitlement: str
    after: Sequence[str] = ()
    type: str = "service"
    count: int = 0
    stopped: bool = False
    # Its newest, which may be queued.
    rollout: Rollout | None = None
    # Tasks of a batch job's latest run.
    succeeded: int = 0
    failed: int = 0


@dataclass(frozen=True)
class FormerOwner:
    """Another entitlement, whose deleted job had the name that is being applied."""

    entitlement: str
    # Its jobs that still use the name.
    users: Sequence[str]


@dataclass(frozen=True)
class Past:
    """How a revision fared."""

    # The state of its latest rollout and the reason for that, or `recorded` if it had none.
    outcome: str = "succeeded"
    reason: str = ""
    # Who reverted away from it.
    reverted_by: str | None = None
    crashes: int = 0

    def trouble(self) -> str:
        """What someone who goes back to it should know. Empty if it ran well."""
        ended = {
            "failed": f"its rollout failed ({self.reason.rstrip('.')})",
            "superseded": f"its rollout never finished ({self.reason})",
            "recorded": "it never had a rollout of its own",
        }
        parts = (
            ended.get(self.outcome),
            self.crashes and f"its tasks crashed {self.crashes} time{'s' * (self.crashes > 1)}",
            self.reverted_by and f"{self.reverted_by} reverted away from it",
        )
        return ", and ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Context:
    """What a command needs to know besides the job."""

    caller: Caller
    entitlements: Mapping[str, Entitlement]
    # The id to give a new rollout.
    rollout_id: int
    # The `JobRollout` that asks. Without one, a new rollout gets a workflow of its own.
    workflow_id: str = ""
    request_id: str = ""
    # Of the name and the aliases being applied, those that another job of the entitlement has.
    taken_names: Mapping[str, str] = field(default_factory=dict)
    # The jobs that the spec being applied follows, directly or through others.
    prerequisites: Mapping[str, Prerequisite] = field(default_factory=dict)
    # The entitlement of each job that the spec being applied uses. None: its store is down.
    owners: Mapping[str, str | None] = field(default_factory=dict)
    former_owner: FormerOwner | None = None
    # Those of all these entitlements that are private.
    private: Collection[str] = ()
    # For a dry run, which shows what happens once the waiting is over.
    skips_waiting: bool = False
    # The job's highest revision. One that never began may not be loaded.
    last_revision: int = 0


@dataclass(frozen=True)
class Decision(Generic[Result]):
    changes: JobChanges
    result: Result
    # A `JobRollout` asked for this, so any new rollout has a workflow already.
    followed: bool


Command = Callable[Concatenate[JobState, Context, Arguments], Decision[Result]]


def command(
    decide: Callable[Concatenate[JobState, Context, Arguments], Result],
) -> Command[Arguments, Result]:
    """Gives the function a draft to change, so that the caller's state stays as it is."""

    @wraps(decide)
    def run(
        state: JobState, context: Context, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Decision[Result]:
        draft = state.draft()
        result = decide(draft, context, *args, **kwargs)
        return Decision(JobChanges(state, draft), result, followed=bool(context.workflow_id))

    return run


def announce(state: JobState, context: Context, kind: str, message: str) -> None:
    """Records the change as an event. The job counts as waiting until the gate has seen it."""
    job = state.job
    job.waiting = job.waiting or "waits for its scheduler"
    job.waiting_since = job.waiting_since or state.now
    state.note(kind, message, author=context.caller.name)
