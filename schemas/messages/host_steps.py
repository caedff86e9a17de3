"""The activities on a host's queue. Each is safe to repeat.

A command names attempts and carries nothing else about them: the agent fetches each one's `Launch`
from the server, so that specs and secrets stay out of Temporal's history, and so that a command
which was delayed cannot start an attempt that has been superseded since.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..base import Message
from ..pool import ProfileSpec

FETCH_IMAGE = "FetchImage"  # FetchImage -> FetchedImage; heartbeats while it runs
MAKE_ROOT_FILESYSTEM = "MakeRootFilesystem"  # Attempts -> StepDone
START_TASKS = "StartTasks"  # Attempts -> StepDone
RELOAD_TASKS = "ReloadTasks"  # Attempts -> StepDone
STOP_TASKS = "StopTasks"  # StopAttempts -> StepDone
TEAR_DOWN_TASKS = "TearDownTasks"  # TearDown -> TornDown
APPLY_PROFILE = "ApplyProfile"  # ApplyProfile -> ProfileOutcome
RUN_ACTION = "RunAction"  # RunAction -> ActionOutcome

MOST_IMAGE_VOLUMES = 16

# Text from a host. PostgreSQL cannot store a NUL.
Remark = Annotated[str, Field(max_length=2000), AfterValidator(lambda text: text.replace("\0", ""))]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class FetchImage(Message):
    job: str
    image: str
    # None for the first host, whose answer pins the revision.
    digest: str | None = None
    # The same for each further image that the job's init steps and sidecars have.
    others: dict[str, str | None] = Field(default_factory=dict)


class FetchedImage(Message):
    digest: Digest | None = None
    others: dict[Remark, Digest] = Field(default_factory=dict, max_length=64)
    error: Remark | None = None
    # Trying again cannot help: no such image, a wrong digest, a corrupt layer, a refused login.
    permanent: bool = False
    # The paths that the image declares with VOLUME.
    volumes: list[Remark] = Field(default_factory=list, max_length=MOST_IMAGE_VOLUMES)


class AttemptId(Message):
    index: int
    # Grows with each attempt of a slot, also across the deletion of its job.
    generation: int


class Attempts(Message):
    """Starting an attempt first stops, gracefully, any older one of its slot on this host."""

    job: str
    attempts: list[AttemptId]


class StopAttempts(Attempts):
    """No attempt up to this generation runs again. One that is unknown is reported as exited."""

    # A deadline's cap on delay plus grace period, in seconds.
    kill_after: float | None = None


class StepDone(Message):
    """The agent has saved the command to its disk. Heartbeats report the outcome."""

    error: Remark | None = None


class Leftover(AttemptId):
    """Stop and remove a slot's attempts up to this generation. Their logs stay."""

    job: str
    # The volume set whose data is to be deleted, if any.
    delete_volume: int | None = None
    # Keep that volume set if any task has been started on it.
    only_if_unused: bool = False


class TearDown(Message):
    leftovers: list[Leftover]


class TornDown(Message):
    # Those of which nothing is left. The others are still stopping, and are asked for again.
    gone: list[Leftover]


class ApplyProfile(Message):
    generation: int
    # None restores the values from before any profile.
    profile: ProfileSpec | None = None
    # The host has a new pool, so remove earlier pools' logs, images and scratch files.
    clear: bool = False


class ProfileOutcome(Message):
    """`working` means "ask again": a reboot or a format is under way."""

    state: Literal["verified", "working", "failed"]
    # For `failed`: which setting failed. The host has gone back to its earlier values.
    detail: Remark = ""
    # Applied to a private copy of /proc/sys and /sys, as dev hosts do.
    private: bool = False


class RunAction(Message):
    """Runs, once per `id`, an action that the host's operator has defined. Repeat it to poll."""

    id: str
    action: str


class ActionOutcome(Message):
    state: Literal["running", "succeeded", "failed"]
    detail: Remark = ""
