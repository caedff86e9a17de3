"""The allocator's copy of the inventory: one row of numbers for each host."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from ...schemas.features import ALL_FEATURES
from .index import Index
from .model import Choice, Demand, Host, Shape
from .packing import Waste, Workload
from .tables import GPU_PART, GPUS, KIND, OWNER, PROFILE, WHOLE_GPU, Codes, Ints, grown
from .traits import Kinds, Owners, Places

_CHUNK = 4096


class Fleet:
    """Hosts by name. Use it from one thread at a time. `seed` breaks ties among equal hosts."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        # Counts writes. It is mixed into the seed, so that sampling varies from one call to the
        # next.
        self.version = 0
        self.rows: dict[str, int] = {}
        self.names: list[str] = []
        # By row; tables.py names the columns.
        self.size: Ints = np.zeros((0, 3), np.int64)
        self.room: Ints = np.zeros((0, 5), np.int64)
        self.traits: Ints = np.zeros((0, 6), np.int32)
        self.gpu_room: Ints = np.zeros((0, 0), np.int16)
        self.owners = Owners()
        self.kinds = Kinds()
        self.places = Places()
        self.profiles: Codes[str | None] = Codes()
        self.closures: Codes[str] = Codes("")
        self.index = Index(self.places)
        self._vacant: list[int] = []
        self._workload = Workload()
        self._hosts_of_kind: Ints = np.zeros(0, np.int64)
        self._waste: Waste | None = None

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
        rows = [self.rows.pop(name) for name in list(names) if name in self.rows]
        np.subtract.at(self._hosts_of_kind, self.traits[rows, KIND], 1)
        self.index.drop(rows)
        self._vacant += rows
        for row in rows:
            self.names[row] = ""

    def observe(self, shape: Shape, count: int = 1) -> None:
        """Records submitted tasks, so that packing leaves room for more like them."""
        if self._workload.add(shape, count):
            self._waste = None

    def host(self, name: str) -> Host:
        row = self.rows[name]
        owner, kind_code, profile, closed, domain, rack = self.traits[row].tolist()
        kind = self.kinds.codes.values[kind_code]
        cpu, memory, disk = self.size[row].tolist()
        cpu_used, memory_used, disk_used = (self.size[row] - self.room[row, :3]).tolist()
        user, lender = self.owners.codes.values[owner]
        datacenter, power_domain = self.places.domains.values[domain]
        return Host(
            name=name,
            cpu=cpu,
            memory=memory,
            disk=disk,
            datacenter=datacenter,
            power_domain=power_domain,
            rack=self.places.racks.values[rack][1],
            labels=self.kinds.labels(kind_code, row),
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
            features=tuple(name for name in ALL_FEATURES if name in kind.features),
        )

    def take(self, demand: Demand, choices: Sequence[Choice]) -> None:
        """Applies an allocation: the hosts join the pool, take its profile and hold the tasks."""
        if not choices:
            return
        shape = demand.shape
        tasks = Counter(self.rows[choice.host] for choice in choices)
        rows = np.array(list(tasks), np.intp)
        self.room[rows, :3] -= np.outer(list(tasks.values()), (shape.cpu, shape.memory, shape.disk))
        if shape.gpu:
            for choice in choices:
                for gpu in choice.gpus:
                    self.gpu_room[self.rows[choice.host], gpu] -= min(shape.gpu, WHOLE_GPU)
            self._sum_up_gpus(rows)
        self.traits[rows, OWNER] = self.owners.encode([(demand.pool, None)])[0]
        self.traits[rows, PROFILE] = self.profiles.code(demand.profile)
        self._reindex(rows)

    def find(self, names: Iterable[str]) -> Ints:
        """The rows of the named hosts. Unknown names are left out."""
        rows = self.rows
        return np.array([rows[name] for name in names if name in rows], np.intp)

    def present(self, rows: Ints) -> Ints:
        """The rows without those of removed hosts."""
        return rows[~np.isin(rows, self._vacant)] if self._vacant else rows

    def waste(self) -> Waste:
        """The packing policy's estimates for the workload known so far."""
        kinds = self.kinds.codes.values
        if self._waste is None or not self._waste.covers(len(kinds), len(self)):
            self._waste = Waste(self._workload, kinds, self._hosts_of_kind[: len(kinds)])
        return self._waste

    def _write(self, hosts: list[Host]) -> None:
        # Do everything that a bad host could make fail before changing anything.
        amounts = np.array(
            [(h.cpu, h.memory, h.disk, h.cpu_used, h.memory_used, h.disk_used) for h in hosts],
            np.int64,
        )
        gpu_room = _gpu_room(hosts)
        np.subtract.at(self._hosts_of_kind, self.traits[self.find(h.name for h in hosts), KIND], 1)
        rows = np.array([self._row(host.name) for host in hosts], np.intp)
        columns = [
            self.owners.encode([(h.user, h.lender) for h in hosts]),
            self.kinds.encode(hosts, rows),
            self.profiles.encode([h.profile for h in hosts]),
            self.closures.encode([h.closed for h in hosts]),
            *self.places.encode(hosts),
        ]
        self._reserve(gpus=gpu_room.shape[1])
        self.traits[rows] = np.array(columns, np.int32).T
        np.add.at(self._hosts_of_kind, self.traits[rows, KIND], 1)
        self.size[rows] = amounts[:, :3]
        self.room[rows, :3] = amounts[:, :3] - amounts[:, 3:]
        if self.gpu_room.shape[1]:
            self.gpu_room[rows] = 0
            self.gpu_room[rows, : gpu_room.shape[1]] = gpu_room
            self._sum_up_gpus(rows)
        self._reindex(rows)

    def _reindex(self, rows: Ints) -> None:
        self.index.update(rows, self.traits, self.room)
        self.version += 1

    def _sum_up_gpus(self, rows: Ints) -> None:
        gpu_room = self.gpu_room.take(rows, 0)
        self.room[rows, GPU_PART] = gpu_room.max(1)
        self.room[rows, GPUS] = (gpu_room == WHOLE_GPU).sum(1)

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
        self._hosts_of_kind = grown(self._hosts_of_kind, len(self.kinds.codes))
        if gpus > self.gpu_room.shape[1]:
            self.gpu_room = np.pad(self.gpu_room, ((0, 0), (0, gpus - self.gpu_room.shape[1])))


def _gpu_room(hosts: list[Host]) -> Ints:
    """What is left of each GPU, with zeros where a host has fewer than the others."""
    width = max([len(host.gpus_used) for host in hosts])
    used = np.full((len(hosts), width), WHOLE_GPU, np.int64)
    if width:
        for position, host in enumerate(hosts):
            if host.gpus_used:
                used[position, : len(host.gpus_used)] = host.gpus_used
    return WHOLE_GPU - np.minimum(np.maximum(used, 0), WHOLE_GPU)
