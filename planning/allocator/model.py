"""What goes into the allocator and what comes out. CPU and GPU in thousandths, sizes in bytes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ...schemas.features import ALL_FEATURES


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    cpu: int
    memory: int
    disk: int = 0
    datacenter: str = ""
    power_domain: str = ""
    rack: str = ""
    # What `require` and `prefer` match, besides the three fields above.
    labels: Mapping[str, str] = field(default_factory=dict)
    gpu_model: str = ""
    # One entry per GPU: how much of it is taken.
    gpus_used: Sequence[int] = ()
    cpu_used: int = 0
    memory_used: int = 0
    disk_used: int = 0
    # The pool (an entitlement that does not `share`) whose tasks may land here now.
    user: str | None = None
    # The pool that keeps this idle host and offers it to borrowers. Then `user` is None.
    lender: str | None = None
    profile: str | None = None
    drivers: Collection[str] = ("process", "container")
    # Why the host takes no new tasks, such as "lost" or "in maintenance". Empty if it takes them.
    closed: str = ""
    features: Collection[str] = ALL_FEATURES


@dataclass(frozen=True, slots=True)
class Shape:
    cpu: int
    memory: int
    disk: int = 0
    # Below 1000 a part of one GPU, else a whole number of GPUs.
    gpu: int = 0
    gpu_models: tuple[str, ...] = ()


@dataclass(frozen=True)
class Demand:
    """A number of identical tasks of one job, to be placed."""

    shape: Shape
    count: int
    pool: str = "default"
    # How many more hosts the pool may take from the free pool. None: any number.
    claimable: int | None = None
    # Takes lenders' idle hosts as well as free ones.
    opportunistic: bool = False
    profile: str | None = None
    driver: str | None = None
    require: Mapping[str, str] = field(default_factory=dict)
    prefer: Mapping[str, str] = field(default_factory=dict)
    spread: Sequence[str] = ()
    max_per_host: int | None = None
    max_per_rack: int | None = None
    gang: bool = False
    # Host to number of the job's tasks that stay there. Spread is judged on these.
    staying: Mapping[str, int] = field(default_factory=dict)
    # Tasks that are leaving a host. They count only towards `max_per_host` and `max_per_rack`.
    leaving: Mapping[str, int] = field(default_factory=dict)
    # Hosts ruled out beforehand, by reason: {"port 5432 is taken": {...}}.
    refused: Mapping[str, Collection[str]] = field(default_factory=dict)
    # Hosts that keep failing this job. They rank last.
    failing: Collection[str] = ()
    # When given, the only hosts to consider.
    only: Collection[str] | None = None
    # What a host must have of `schemas.features`.
    features: Collection[str] = ()
    # The bytes of each host's memory that the pool's profile takes, or will take.
    huge_pages: int = 0


@dataclass(frozen=True, slots=True)
class Choice:
    host: str
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Allocation:
    # At most `count`; for a gang all or none.
    choices: list[Choice]
    # If some task did not fit: for each rule, the number of hosts that failed it first.
    refusals: dict[str, int] = field(default_factory=dict)
    # How many more hosts the quota would have to allow for the rest to fit, if that would help.
    hosts_over_quota: int = 0
    # For a gang that was refused: how many of its tasks there is room for.
    gang_room: int = 0
    # The caller's own explanation of why the rest do not fit. It replaces the counts.
    note: str = ""
