"""What is reserved on a host and in an entitlement, and whether one more task fits.

The allocator proposes from a cache, and this check decides. The store runs it on locked rows, so no
host is over-committed or given to two owners, and no quota is exceeded.
"""

from dataclasses import dataclass, field, replace
from itertools import zip_longest
from random import Random

from ..schemas.pool import EntitlementSpec
from ..schemas.units import format_bytes
from .allocator.tables import WHOLE_GPU
from .records import Placement, Revision

# Below Linux's ephemeral range, which starts at 32768.
AUTO_PORTS = range(20_000, 30_000)


class DoesNotFit(Exception):
    pass


class OverQuota(DoesNotFit):
    pass


@dataclass(slots=True)
class HostAccount:
    name: str
    cpu: int
    memory: int
    disk: int
    gpus: int = 0
    cpu_used: int = 0
    memory_used: int = 0
    disk_used: int = 0
    gpus_used: list[int] = field(default_factory=list)
    tenants: int = 0
    # Loaded only when the job at hand has ports.
    ports: set[int] = field(default_factory=set)

    def add(self, placement: Placement, sign: int = 1) -> None:
        self.cpu_used += sign * placement.cpu
        self.memory_used += sign * placement.memory
        self.disk_used += sign * placement.disk
        self.tenants += sign * placement.tenant
        if placement.gpu_shares:
            pairs = zip_longest(self.gpus_used, placement.gpu_shares, fillvalue=0)
            self.gpus_used = [used + sign * share for used, share in pairs]
        if sign > 0:
            self.ports.update(placement.taken_ports)
        else:
            self.ports.difference_update(placement.taken_ports)


@dataclass(slots=True)
class EntitlementAccount:
    spec: EntitlementSpec
    pool: str
    hosts_used: int = 0
    cpu_used: int = 0
    memory_used: int = 0

    def add(self, placement: Placement, sign: int = 1) -> None:
        if placement.charged:
            self.cpu_used += sign * placement.cpu
            self.memory_used += sign * placement.memory

    @property
    def claimable(self) -> int | None:
        quota = self.spec.quota.hosts
        return None if quota is None else max(0, quota - self.hosts_used)

    def tasks_that_fit(self, cpu: int, memory: int, wanted: int) -> int:
        quota = self.spec.quota
        if quota.cpu is not None and cpu > 0:
            wanted = min(wanted, (round(quota.cpu * 1000) - self.cpu_used) // cpu)
        if quota.memory is not None and memory > 0:
            wanted = min(wanted, (quota.memory - self.memory_used) // memory)
        return max(0, wanted)

    @property
    def hosts_beyond_quota(self) -> int:
        """An entitlement that shares or borrows its hosts may own none."""
        spec = self.spec
        allowed = 0 if spec.share or spec.opportunistic else spec.quota.hosts
        return 0 if allowed is None else max(0, self.hosts_used - allowed)

    def use_beyond_quota(self, unused_hosts: int) -> str:
        """What it uses of the first resource whose quota that exceeds. Empty if there is none."""
        quota = self.spec.quota
        for limit, used, amount in (
            (quota.hosts, self.hosts_used - unused_hosts, "{} hosts"),
            (quota.cpu, self.cpu_used / 1000, "{:g} cores"),
            (quota.memory, self.memory_used, format_bytes(self.memory_used) + " of memory"),
        ):
            if limit is not None and used > limit:
                return amount.format(used)
        return ""

    def shortfall(self, cpu: int, memory: int) -> str:
        """Says by how much this extra use would exceed the quota. Empty if it would not."""
        quota, short = self.spec.quota, []
        if quota.cpu is not None and cpu > 0:
            cores = (self.cpu_used + cpu - round(quota.cpu * 1000)) / 1000
            if cores > 0:
                short.append(f"{cores:g} core{'s' if cores != 1 else ''}")
        if quota.memory is not None and memory > 0 and self.memory_used + memory > quota.memory:
            short.append(f"{format_bytes(self.memory_used + memory - quota.memory)} of memory")
        if not short:
            return ""
        return f"the quota of entitlement {self.spec.name} is short by {' and '.join(short)}"


def fit(
    host: HostAccount,
    revision: Revision,
    present: Placement,
    random: Random,
    gpus: tuple[int, ...] = (),
) -> Placement:
    """Grows `present` so that the revision fits in it too. `host` already counts `present`."""
    spec = revision.spec
    grown = replace(
        present,
        entitlement=spec.entitlement,
        shape=revision.shape,
        cpu=max(present.cpu, spec.cpu_milli),
        memory=max(present.memory, spec.memory),
        disk=max(present.disk, spec.disk),
    )
    for name, more, free in (
        ("CPU", grown.cpu - present.cpu, host.cpu - host.cpu_used),
        ("memory", grown.memory - present.memory, host.memory - host.memory_used),
        ("disk", grown.disk - present.disk, host.disk - host.disk_used),
    ):
        if more > max(free, 0):
            raise DoesNotFit(f"{host.name} lacks {name}")
    if spec.resources.gpu or present.gpus:
        grown.gpus = _pick_gpus(host, spec.resources.gpu_milli, present, gpus)
        shares = _gpu_shares(spec.resources.gpu_milli, grown.gpus)
        grown.gpu_shares = [
            max(both) for both in zip_longest(present.gpu_shares, shares, fillvalue=0)
        ]
    if spec.ports or present.ports:
        grown.ports = _pick_ports(host, revision, present, random)
        grown.taken_ports = sorted({*present.taken_ports, *grown.ports.values()})
    return grown


def exact_placement(
    placement: Placement, revision: Revision, ports: dict[str, int], gpus: list[int]
) -> None:
    """Shrinks a placement to the one attempt that runs in it."""
    spec = revision.spec
    placement.shape, placement.charged = revision.shape, not spec.placement.whole_fleet
    placement.cpu, placement.memory = spec.cpu_milli, spec.memory
    placement.disk = spec.disk
    placement.ports, placement.taken_ports = ports, sorted(ports.values())
    placement.gpus, placement.gpu_shares = gpus, _gpu_shares(spec.resources.gpu_milli, gpus)


def _gpu_shares(milli: int, gpus: list[int]) -> list[int]:
    if not gpus:
        return []
    return [min(milli, WHOLE_GPU) if at in gpus else 0 for at in range(max(gpus) + 1)]


def _pick_gpus(
    host: HostAccount, milli: int, present: Placement, suggested: tuple[int, ...]
) -> list[int]:
    if not milli:
        return []
    share, wanted = min(milli, WHOLE_GPU), max(1, milli // WHOLE_GPU)
    others = [
        used - own for used, own in zip_longest(host.gpus_used, present.gpu_shares, fillvalue=0)
    ]
    roomy = [at for at, used in enumerate(others[: host.gpus]) if used + share <= WHOLE_GPU]
    if len(roomy) < wanted:
        raise DoesNotFit(f"{host.name} lacks GPUs")
    roomy.sort(key=lambda at: (at not in suggested, at not in present.gpus, -others[at]))
    return sorted(roomy[:wanted])


def _pick_ports(
    host: HostAccount, revision: Revision, present: Placement, random: Random
) -> dict[str, int]:
    others = host.ports.difference(present.taken_ports)
    picked = {name: port for name, port in revision.spec.host_ports.items() if port != "auto"}
    for port in picked.values():
        if port in others:
            raise DoesNotFit(f"port {port} is taken on {host.name}")
    automatic = [name for name in revision.spec.ports if name not in picked]
    for name in automatic:
        earlier = present.ports.get(name)
        if earlier and earlier not in others and earlier not in picked.values():
            picked[name] = earlier
    for name in automatic:
        if name not in picked:
            picked[name] = _free_port(host, {*host.ports, *picked.values()}, random)
    return picked


def _free_port(host: HostAccount, taken: set[int], random: Random) -> int:
    # Pick at random, so that a new task is unlikely to get calls meant for one that just stopped.
    start = random.randrange(len(AUTO_PORTS))
    for offset in range(len(AUTO_PORTS)):
        port = AUTO_PORTS[(start + offset) % len(AUTO_PORTS)]
        if port not in taken:
            return port
    raise DoesNotFit(f"{host.name} has no free port")
