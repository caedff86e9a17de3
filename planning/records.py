"""The records that planners work on. Each has some of a table's columns; times are epoch seconds.

A planner changes only its own copies. The copies are shallow, so a list or a dictionary in a record
is replaced, and never changed in place.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal

from ..schemas.features import ALL_FEATURES, missing_feature
from ..schemas.job import JobSpec
from ..schemas.messages.agent_api import SPEC_KEY, AttemptState
from ..schemas.messages.volumes import Action as WorkAction
from ..schemas.messages.volumes import Phase, WorkKind
from ..schemas.references import References, references
from ..schemas.reloading import reloadable_files, restart_part
from ..schemas.taskcontrol import Action, Cause, Impact, Kind, Outcome

# regular: one of the job's `count` slots.
# spare: a surge task. It starts before the regular task that it replaces is stopped.
# leaving: no longer wanted, and its stop needs approval.
# dropped: a surge task that is no longer wanted.
# retired: stopped, and kept only for its volume.
Role = Literal["regular", "spare", "leaving", "dropped", "retired"]
# To a controller, a reload is a restart that has the flag `reload`.
OperationKind = Kind | Literal["reload"]

IMPACTS: tuple[Impact, ...] = ("network", "runtime_state", "full_state", "host_loss")


@dataclass(frozen=True)
class Event:
    """An entry for the event log. One with an entitlement is hidden from other teams."""

    kind: str
    message: str
    author: str = "opentwine"
    entitlement: str | None = None
    job: str | None = None
    host: str | None = None
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Job:
    name: str
    entitlement: str = "default"
    type: str = "service"
    # The newest revision. 0 until the job is first applied.
    revision: int = 0
    rollout_id: int | None = None
    # A later rollout that has not begun, because of `after`. It waits, or has failed.
    queued_id: int | None = None
    # The last revision whose rollout succeeded, and the generation that had been reached by then.
    stable_revision: int | None = None
    settled_generation: int = 0
    count: int = 1
    goal: Literal["run", "stop", "delete"] = "run"
    paused: bool = False
    delete_volumes: bool = False
    # Deleted, and nothing runs. The row stays for its counters and for volumes that were kept.
    gone: bool = False
    generation: int = 0
    # Attempts older than this are to be restarted; for a batch job, run again.
    restart_before: int = 0
    operations_made: int = 0
    # The number of the latest call to the controller, and what that call offered.
    sequence: int = 0
    offer: dict[str, Any] | None = None
    # Why operations that are ready have not been approved.
    gate_reason: str = ""
    controller_fault: str = ""
    # Which of its backups have failed, and why.
    backup_fault: str = ""
    # If a scheduled backup has not succeeded by then, it is overdue.
    backup_deadline: float | None = None
    waiting: str = ""
    waiting_since: float | None = None
    refers_to: list[str] = field(default_factory=list)
    # Those of them whose healthy tasks its templates list.
    watches: list[str] = field(default_factory=list)
    created_at: float = 0

    @property
    def exists(self) -> bool:
        """False for a name that is only reserved, and for a job that has been deleted."""
        return self.revision > 0 and not self.gone


@dataclass
class Revision:
    number: int
    spec: JobSpec
    # Equal for two revisions if going from one to the other changes nothing for a task.
    task_version: int
    # Of the first of `spec.images`, and of the others by name. One fetch sets both.
    image_digest: str | None = None
    other_digests: dict[str, str] = field(default_factory=dict)
    secret_versions: dict[str, int] = field(default_factory=dict)
    # A revision with the same spec and newer secrets. This one's tasks are to restart with it.
    renewed_by: int | None = None
    author: str = ""
    note: str = ""

    @cached_property
    def references(self) -> References:
        return references(self.spec)

    @cached_property
    def restart_references(self) -> References:
        return references(self.spec, "restart")

    @cached_property
    def reload_references(self) -> References:
        return references(self.spec, "reload")

    @cached_property
    def reloads(self) -> bool:
        return bool(reloadable_files(self.spec))

    def differs_only_in_reloads(self, spec: JobSpec, secrets: dict[str, int]) -> bool:
        fixed = [name for name, use in spec.secrets.items() if use.on_change == "restart"]
        return (
            self.reloads
            and restart_part(self.spec) == restart_part(spec)
            and all(self.secret_versions.get(name) == secrets.get(name) for name in fixed)
        )

    def can_reload_to(self, other: "Revision") -> bool:
        same_images = (self.image_digest, self.other_digests) == (
            other.image_digest,
            other.other_digests,
        )
        return same_images and self.differs_only_in_reloads(other.spec, other.secret_versions)

    @cached_property
    def features(self) -> frozenset[str]:
        return self.spec.features

    @cached_property
    def shape(self) -> str:
        """Equal for two revisions if a placement made for one serves the other."""
        spec, resources = self.spec, self.spec.resources
        needs = (
            (spec.entitlement, spec.cpu_milli, spec.memory, spec.disk),
            (resources.gpu_milli, sorted(spec.host_ports.items()), bool(spec.volumes)),
        )
        return sha256(repr(needs).encode()).hexdigest()[:12]


@dataclass(slots=True)
class Rollout:
    id: int
    # waiting: it is queued until the jobs in its `after` are ready.
    # canary: it waits to be promoted. reverting: it has failed, and its revert has not begun.
    state: Literal["waiting", "running", "canary", "reverting", "succeeded", "failed", "superseded"]
    started_at: float
    revision: int = 0
    workflow_id: str = ""
    author: str = ""
    # It may go beyond its canary. True from the start if it has no canary stage.
    promoted: bool = False
    is_revert: bool = False
    # What new tasks run while this revision may not spread. None for a first deployment.
    fallback_revision: int | None = None
    # The automatic revert that followed this rollout's failure.
    reverted_by: int | None = None
    reason: str = ""
    # The task that made it fail by not becoming healthy.
    failed_task: int | None = None
    updated: int = 0
    ended_at: float | None = None
    warning: str = ""

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running", "canary", "reverting")


@dataclass(slots=True)
class Task:
    index: int
    revision: int
    role: Role = "regular"
    # Set when its first attempt there begins. Until then the operation has the reservation.
    host: str | None = None
    # The host that a system task belongs to.
    home: str | None = None
    generation: int = 0
    # When its current start or stop was last sent.
    sent_at: float = 0
    # The attempt with this generation still belongs to the task: no cleanup has been asked for.
    attached: bool = False
    # It should run and take traffic. This becomes false when a stop is approved.
    serving: bool = False
    has_run: bool = False
    # How many of its attempt's restarts after a crash the controller has been told of.
    restarts_told: int = 0
    replacement: bool = False
    joining: bool = False
    # A digest of what its references resolved to when it started.
    inputs: str = ""
    # A generation that was taken when it was last given a new revision by a reload.
    reloaded: int = 0
    # When it left discovery, while its stop waits for the jobs that list it to reload.
    unlisted_at: float | None = None
    # The address that its host had when it started.
    address: str = ""
    # Why its host has not confirmed its start or stop, and since when the host has refused to.
    host_error: str = ""
    refused_since: float | None = None
    # The host, address and ports that references to this task resolve to.
    place: dict[str, Any] | None = None
    # For a batch task that is over.
    outcome: Literal["succeeded", "failed"] | None = None
    failures: int = 0
    not_before: float = 0
    # A request by a user or the rebalancer, with the key `cause` and optionally `kind`, `to`,
    # `discard` and `expires`. See `Needs._requested`.
    request: dict[str, Any] | None = None
    # Its controller's choice for each drain request, by the request's id.
    choices: dict[str, Action] = field(default_factory=dict)

    @property
    def discards_volume(self) -> bool:
        return bool(self.request and self.request.get("discard"))


@dataclass(slots=True)
class Attempt:
    index: int
    generation: int
    host: str
    revision: int
    ports: dict[str, int] = field(default_factory=dict)
    gpus: list[int] = field(default_factory=list)
    state: AttemptState = "preparing"
    # 0 until the agent's first report of it.
    serial: int = 0
    healthy: bool = False
    pid: int | None = None
    restarts: int = 0
    exit_code: int | None = None
    reason: str = ""
    ports_in_use: list[str] = field(default_factory=list)
    # When it first started, and when its current or last run did.
    started_at: float | None = None
    run_started_at: float | None = None
    last_run_seconds: float | None = None
    # How many runs in a row have ended soon after they began.
    short_runs: int = 0
    cannot_start: bool = False
    # Each `PartStatus` that its agent reported. They are only shown.
    parts: list[dict[str, Any]] | None = None
    # See `AttemptReport`.
    received: dict[str, str] = field(default_factory=dict)
    loaded: dict[str, str] = field(default_factory=dict)
    reload_error: str = ""
    # When it was first heard of, turned healthy or unhealthy, or began or ended a reload.
    changed_at: float = 0

    @property
    def is_reloading(self) -> bool:
        """Its host has a revision that it does not use yet."""
        return self.received.get(SPEC_KEY) != self.loaded.get(SPEC_KEY)


@dataclass(slots=True)
class Operation:
    number: int
    index: int
    kind: OperationKind
    cause: Cause
    revision: int
    created_at: float
    # left: it keeps running through a drain, and counts as down until the drain ends.
    state: Literal["pending", "stopping", "starting", "left"] = "pending"
    from_host: str | None = None
    # The host that is reserved for it. For a restart or a start in place, the task's own host.
    to_host: str | None = None
    only_host: str | None = None
    drain: int | None = None
    deadline: float | None = None
    # False for those that are reported but need no approval.
    gated: bool = True
    leave: bool = False
    discard: bool = False
    # A move that starts its task on a copy of its volumes, or on a restored backup.
    keeps_data: bool = False
    # Whether a surge task should start first, and that task's index once it exists.
    start_first: bool = False
    surge_index: int | None = None
    no_room: str = ""
    # There was no room for the first choice, so it is trying the second.
    fallback: bool = False
    fetched: bool = False
    fetch_error: str = ""
    failing_since: float | None = None
    retry_at: float = 0
    # The change to the task's host that makes it necessary, if one does.
    why: str = ""
    # Why it cannot even be prepared.
    blocked: str = ""
    # Why it is not ready, or what it waits for once approved.
    reason: str = ""
    # `Job.sequence` when it last became ready. Only a later call can have offered it.
    ready_since: int | None = None
    overridden: bool = False
    forced: bool = False
    approved_at: float | None = None
    outcome: Outcome | None = None
    ended_at: float | None = None


@dataclass(slots=True)
class Placement:
    """While a task changes in place, this covers both its old and its new attempt."""

    index: int
    host: str
    entitlement: str
    # The `Revision.shape` that `ports` and `gpus` were picked for. Empty if only a volume is left.
    shape: str = ""
    cpu: int = 0
    memory: int = 0
    disk: int = 0
    gpus: list[int] = field(default_factory=list)
    # How much it takes of each of the host's GPUs.
    gpu_shares: list[int] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)
    taken_ports: list[int] = field(default_factory=list)
    volume_id: int = 0
    # False for system tasks, which do not keep a host assigned to an entitlement.
    tenant: bool = True
    # False for a move's destination while the source is still charged to the quota.
    charged: bool = True
    # The ids of the drain requests that this slot no longer blocks.
    cleared_for: list[int] = field(default_factory=list)


@dataclass(slots=True)
class PendingCleanup:
    index: int
    generation: int
    host: str
    delete_volume: int | None = None
    # The host was lost before it confirmed the exit, so the attempt may still be running.
    may_run: bool = False
    sent_at: float = 0
    # The volume is an unfinished copy. The host keeps it if a task has started on it after all.
    only_if_unused: bool = False


@dataclass(slots=True)
class VolumeWork:
    """A move, restore or backup of all of a slot's volumes."""

    # For a move or a restore, this is also the `volume_id` of the new copy.
    id: int
    index: int
    kind: WorkKind
    entitlement: str
    # The copy that was in use when the work began.
    host: str
    volume_id: int
    started_at: float
    phase_at: float
    to_host: str | None = None
    # Who asked for it. Empty if the gate or a schedule began it.
    author: str = ""
    phase: Phase = "reserving"
    # So much is copied that the task may be stopped.
    ready: bool = False
    error: str = ""
    ended_at: float | None = None

    # What a host is doing for it now. See `planning/volumes/actions.py`.
    action: WorkAction | Literal[""] = ""
    serial: int = 0
    action_began_at: float = 0
    heard_at: float = 0
    failures: int = 0
    retry_at: float = 0
    bytes: int = 0
    percent: int = 0

    # For a move. See `Offer` and `Instructions`.
    passes: int = 0
    offer: dict[str, Any] | None = None
    changed_since: float | None = None

    # The backup that it makes or restores.
    repository: str = ""
    snapshot: str = ""
    volumes: list[str] = field(default_factory=list)
    consistency: str | None = None

    @property
    def subject(self) -> str:
        return f"the volumes of task {self.index}"

    @property
    def is_filling(self) -> bool:
        """It fills a new copy, and the old one is still the one in use."""
        before_switch = ("reserving", "copying", "finishing", "verified")
        return self.kind != "backup" and self.phase in before_switch

    @property
    def has_old_copy(self) -> bool:
        return self.phase in ("starting", "keeping")

    def enter(self, phase: Phase, now: float) -> None:
        """An action of the earlier phase no longer counts, even if a host is still running it."""
        self.phase, self.phase_at, self.action, self.error = phase, now, "", ""
        self.failures, self.retry_at = 0, 0

    def end(self, phase: Phase, now: float, error: str = "") -> None:
        self.enter(phase, now)
        self.ended_at, self.error, self.offer = now, error, None


@dataclass(frozen=True, slots=True)
class DrainRequest:
    """A request to keep a host free of tasks. A host may have one from each of several owners."""

    id: int
    cause: Cause
    impact: Impact = "runtime_state"
    # notice: it is only announced. closed: the host is cordoned. draining: tasks must leave.
    # handed_over: the host is empty, and the owner is working on it.
    phase: Literal["notice", "closed", "draining", "handed_over"] = "draining"
    # Such as `maintenance/kernel-patch`.
    owner: str = ""
    # What tasks do unless their controller chooses. With None, see `action_for` in the gate.
    action: Action | None = None
    starts_at: float = 0
    ends_at: float | None = None
    deadline: float | None = None
    note: str = ""
    # The workflow to signal when the host's tasks change, as `KIND/KEY`.
    workflow: str = ""
    # These four belong to the rule in `planning/drains.py`.
    stops_allowed: bool = True
    began_at: float = 0
    retries: int = 0
    retry_at: float = 0

    @property
    def is_active(self) -> bool:
        return self.phase in ("draining", "handed_over")

    @property
    def destroys_state(self) -> bool:
        return self.impact in ("full_state", "host_loss")

    @property
    def evicts(self) -> bool:
        """Whether tasks must leave for good, and so cannot stop in place."""
        return self.destroys_state or self.cause == "recall"


def most_severe(drains: Iterable[DrainRequest]) -> DrainRequest | None:
    return max(drains, key=lambda drain: (IMPACTS.index(drain.impact), -drain.id), default=None)


@dataclass(slots=True)
class Host:
    name: str
    address: str = ""
    datacenter: str = ""
    power_domain: str = ""
    rack: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    drivers: list[str] = field(default_factory=lambda: ["process", "container"])
    gpu_model: str = ""
    agentless: bool = False
    # The pool whose tasks may run here.
    pool: str | None = None
    ready: bool = True
    # The number of placements on it, not counting system tasks.
    tenants: int = 0
    closed: str = ""
    lost: bool = False
    fenced: bool = False
    # Its heartbeat is overdue, even if it is not marked as suspect yet.
    silent: bool = False
    seen_at: float = 0
    # As in the table `hosts`.
    state: str = "healthy"
    state_since: float = 0
    profile_fault: str = ""
    drains: list[DrainRequest] = field(default_factory=list)
    # Loaded for system jobs only: other jobs have yet to leave this draining host.
    others_remain: bool = False
    features: Collection[str] = ALL_FEATURES
    # What tasks may use. Huge pages are not part of `memory`.
    cpu: int = 0
    memory: int = 0
    disk: int = 0
    gpus: int = 0
    # See `planning.hosts.why_over_committed` and `excess`.
    over_committed: str = ""
    excess: frozenset[tuple[str, int]] = frozenset()
    # What it once matched and no longer does, as `KEY=VALUE`.
    lost_labels: list[str] = field(default_factory=list)
    # It runs tasks that the database has no record of.
    has_strays: bool = False

    @property
    def active_drain(self) -> DrainRequest | None:
        """The most severe of the drain requests that need the host empty."""
        return (
            most_severe(drain for drain in self.drains if drain.is_active) if self.drains else None
        )

    def drain_of(self, owner: str) -> DrainRequest | None:
        return next((drain for drain in self.drains if drain.owner == owner), None)

    def lacks_for(self, revision: Revision) -> str:
        """Describes a feature that the revision uses and this host lacks, if there is one."""
        return missing_feature(revision.features, self.features)

    def lacks(self, required: dict[str, str]) -> list[str]:
        place = {"datacenter": self.datacenter, "power_domain": self.power_domain}
        labels = {**self.labels, **place, "rack": self.rack}
        return [f"{name}={value}" for name, value in required.items() if labels.get(name) != value]
