"""The allocator's copy of the inventory: one row of numbers for each host."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from .model import Choice, Demand, Host, Shape
from .tables import Codes, Ints, grown

WHOLE_GPU = 1000
# Columns of `Fleet.room` and `Fleet.size`.
CPU, MEMORY, DISK = range(3)
# Columns of `Fleet.traits`.
OWNER, KIND, PROFILE, CLOSED, DOMAIN, RACK = range(6)
# The code of no owner.
FREE = 0

_CHUNK = 8192


class Kind(NamedTuple):
    """What like hosts have in common."""

    labels: tuple[tuple[str, str], ...]
    drivers: frozenset[str]
    gpu_model: str
    gpus: int


class Fleet:
    """Hosts by name. Use it from one thread at a time."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.rows: dict[str, int] = {}
        self.names: list[str] = []
        self.size: Ints = np.zeros((0, 3), np.int64)
        self.room: Ints = np.zeros((0, 3), np.int64)
        self.gpu_room: Ints = np.zeros((0, 0), np.int16)
        self.traits: Ints = np.zeros((0, 6), np.int32)
        self.owners: Codes[tuple[str | None, str | None]] = Codes((None, None))
        self.kinds: Codes[Kind] = Codes()
        self.profiles: Codes[str | None] = Codes()
        self.closures: Codes[str] = Codes("")
        self.datacenters: Codes[str] = Codes()
        self.domains: Codes[tuple[str, str]] = Codes()
        self.racks: Codes[tuple[int, str]] = Codes()
        self.datacenter_of: Ints = np.zeros(0, np.int32)
        self.workload: Counter[Shape] = Counter()
        self._vacant: list[int] = []

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return name in self.rows

    def update(self, hosts: Iterable[Host]) -> None:
        """Inserts hosts, or overwrites those of the same name."""
        remaining = iter(hosts)
        while chunk := {host.name: host for host in islice(remaining, _CHUNK)}:
            self._write(list(chunk.values()))

    def remove(self, names: Iterable[str]) -> None:
        """Forgets hosts. Unknown names are ignored."""
        self._vacant += [self.rows.pop(name) for name in list(names) if name in self.rows]

    def observe(self, shape: Shape, count: int = 1) -> None:
        """Records submitted tasks, so that packing leaves room for more of their like."""
        self.workload[shape] += count

    def host(self, name: str) -> Host:
        row = self.rows[name]
        owner, kind_code, profile, closed, domain, rack = self.traits[row].tolist()
        kind = self.kinds.values[kind_code]
        cpu, memory, disk = self.size[row].tolist()
        cpu_used, memory_used, disk_used = (self.size[row] - self.room[row]).tolist()
        user, lender = self.owners.values[owner]
        datacenter, power_domain = self.domains.values[domain]
        return Host(
            name=name,
            cpu=cpu,
            memory=memory,
            disk=disk,
            datacenter=datacenter,
            power_domain=power_domain,
            rack=self.racks.values[rack][1],
            labels=dict(kind.labels),
            gpu_model=kind.gpu_model,
            gpus_used=tuple((WHOLE_GPU - self.gpu_room[row, : kind.gpus]).tolist()),
            cpu_used=cpu_used,
            memory_used=memory_used,
            disk_used=disk_used,
            user=user,
            lender=lender,
            profile=self.profiles.values[profile],
            drivers=tuple(sorted(kind.drivers)),
            closed=self.closures.values[closed],
        )

    def take(self, demand: Demand, choices: Sequence[Choice]) -> None:
        """Applies an allocation: the hosts join the pool, take its profile and hold the tasks."""
        shape = demand.shape
        rows = np.array([self.rows[choice.host] for choice in choices], np.intp)
        np.subtract.at(self.room, rows, (shape.cpu, shape.memory, shape.disk))
        if shape.gpu:
            for row, choice in zip(rows, choices, strict=True):
                self.gpu_room[row, list(choice.gpus)] -= min(shape.gpu, WHOLE_GPU)
        self.traits[rows, OWNER] = self.owners.code((demand.pool, None))
        self.traits[rows, PROFILE] = self.profiles.code(demand.profile)

    def find(self, names: Iterable[str]) -> Ints:
        """The rows of those of the hosts that are known."""
        rows = self.rows
        return np.array([rows[name] for name in names if name in rows], np.intp)

    def _write(self, hosts: list[Host]) -> None:
        amounts = np.array(
            [(h.cpu, h.memory, h.disk, h.cpu_used, h.memory_used, h.disk_used) for h in hosts],
            np.int64,
        )
        traits = self._encode(hosts)
        rows = np.array([self._row(host.name) for host in hosts], np.intp)
        self._reserve(max(len(host.gpus_used) for host in hosts))
        self.size[rows] = amounts[:, :3]
        self.room[rows] = amounts[:, :3] - amounts[:, 3:]
        self.traits[rows] = traits
        if width := self.gpu_room.shape[1]:
            absent = (WHOLE_GPU,) * width
            used = [(*host.gpus_used, *absent)[:width] for host in hosts]
            self.gpu_room[rows] = WHOLE_GPU - np.array(used, np.int16)

    def _encode(self, hosts: list[Host]) -> Ints:
        known = len(self.domains)
        domains = self.domains.encode([(h.datacenter, h.power_domain) for h in hosts])
        if added := self.domains.values[known:]:
            codes = self.datacenters.encode(datacenter for datacenter, _ in added)
            self.datacenter_of = np.append(self.datacenter_of, codes)
        kinds = [
            Kind(
                tuple(sorted(h.labels.items())), frozenset(h.drivers), h.gpu_model, len(h.gpus_used)
            )
            for h in hosts
        ]
        columns = [
            self.owners.encode([(h.user, h.lender) for h in hosts]),
            self.kinds.encode(kinds),
            self.profiles.encode([h.profile for h in hosts]),
            self.closures.encode([h.closed for h in hosts]),
            domains,
            self.racks.encode(zip(domains, [h.rack for h in hosts], strict=True)),
        ]
        return np.array(columns, np.int32).T

    def _row(self, name: str) -> int:
        row = self.rows.get(name)
        if row is None:
            if self._vacant:
                row = self._vacant.pop()
                self.names[row] = name
            else:
                row = len(self.names)
                self.names.append(name)
            self.rows[name] = row
        return row

    def _reserve(self, gpus: int) -> None:
        rows = len(self.names)
        self.size, self.room = grown(self.size, rows), grown(self.room, rows)
        self.traits, self.gpu_room = grown(self.traits, rows), grown(self.gpu_room, rows)
        if gpus > self.gpu_room.shape[1]:
            self.gpu_room = np.pad(self.gpu_room, ((0, 0), (0, gpus - self.gpu_room.shape[1])))
