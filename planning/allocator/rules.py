"""One demand's hard rules and preferences, applied to many hosts or cells at once."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from .fleet import Fleet
from .model import Demand
from .packing import gpus_needed
from .tables import (
    CLOSED,
    CPU,
    DISK,
    DOMAIN,
    GPU_PART,
    GPUS,
    KIND,
    MEMORY,
    OWNER,
    PROFILE,
    RACK,
    WHOLE_GPU,
    Ints,
    Mask,
    Tally,
)

# A host's standing with the pool. Those from FREE on cost a claim.
OWN, IDLE, FREE, LENT, FOREIGN = range(5)
# A rank adds up these and twice the standing. Lower is better.
WRONG_PROFILE, WASTEFUL, NEEDLESS_GPUS, NOT_PREFERRED = 1, 16, 32, 64

OTHERS = "belong to other entitlements"
OVER_QUOTA = "are beyond the quota"
RACK_IS_FULL = "are in a rack at max_per_rack"
_NO_GPU, _NO_CPU, _NO_MEMORY, _NO_DISK = "lack free GPUs", "lack CPU", "lack memory", "lack disk"


class Lots(NamedTuple):
    """Hosts, or cells of the index. A cell has the room of its roomiest host, and no rack."""

    ids: Ints
    traits: Ints
    room: Ints
    are_hosts: bool

    def where(self, keep: Mask) -> "Lots":
        kept = keep.nonzero()[0]
        if len(kept) == len(keep):
            return self
        return Lots(
            self.ids[kept], self.traits.take(kept, 0), self.room.take(kept, 0), self.are_hosts
        )


class _Label(NamedTuple):
    """Who has a label: a table by one column of traits, or else some rows."""

    text: str
    column: int
    table: Mask
    rows: Ints | None = None

    def on(self, lots: Lots) -> Mask:
        if self.rows is None:
            return self.table.take(lots.traits[:, self.column])
        return np.isin(lots.ids, self.rows) & lots.are_hosts


class Presence:
    """How many of the job's tasks each host and place has."""

    def __init__(self, fleet: Fleet, *tasks: Mapping[str, int]) -> None:
        rows = np.fromiter(map(fleet.rows.get, chain(*tasks), repeat(-1)), np.int64)
        counts = np.fromiter(chain(*(part.values() for part in tasks)), np.int64)
        if len(rows):
            rows, counts = rows[rows >= 0], counts[rows >= 0]
        self._fleet, self._rows, self._counts = fleet, rows, counts
        self.host = Tally(rows, counts)

    @cached_property
    def rack(self) -> Tally:
        return Tally(self._fleet.traits[self._rows, RACK], self._counts)

    def within(self, places: Ints) -> Ints:
        """Tasks by zone or by area, given each power domain's."""
        return np.bincount(places, self._by_domain).astype(np.int64)

    @cached_property
    def _by_domain(self) -> Ints:
        domains = len(self._fleet.places.domains)
        return np.bincount(self._fleet.traits[self._rows, DOMAIN], self._counts, domains)


class Rules:
    def __init__(self, fleet: Fleet, demand: Demand) -> None:
        self.fleet, self.demand = fleet, demand
        self.staying = Presence(fleet, demand.staying)
        self.present = (
            Presence(fleet, demand.staying, demand.leaving) if demand.leaving else self.staying
        )
        self.failing = fleet.find(demand.failing)
        self.required = [self._label(*label) for label in demand.require.items()]
        self.preferred = [self._label(*label) for label in demand.prefer.items()]
        self._refused = {reason: fleet.find(hosts) for reason, hosts in demand.refused.items()}

        standings = dict.fromkeys(fleet.owners.of_user.get(demand.pool, ()), OWN)
        standings[fleet.owners.FREE] = FREE
        if demand.opportunistic:
            standings |= dict.fromkeys(fleet.owners.of_lender.values(), LENT)
        if demand.pool in fleet.owners.of_lender:
            standings[fleet.owners.of_lender[demand.pool]] = IDLE
        self.owners = list(standings)
        self._standing = np.full(len(fleet.owners.codes), FOREIGN)
        self._standing[self.owners] = list(standings.values())

        # By power domain: the zone and the area within which tasks are spread first and second.
        datacenter = fleet.places.datacenter
        self.zone = datacenter * ("datacenter" in demand.spread)
        self.area = np.arange(len(datacenter)) if "power_domain" in demand.spread else self.zone

    def hosts(self, rows: Ints) -> Lots:
        return Lots(rows, self.fleet.traits.take(rows, 0), self.fleet.room.take(rows, 0), True)

    def cells(self, cells: Ints) -> Lots:
        index = self.fleet.index
        return Lots(cells, index.traits.take(cells, 0), index.most_room.take(cells, 0), False)

    def standing(self, lots: Lots) -> Ints:
        return self._standing.take(lots.traits[:, OWNER])

    def checks(self, lots: Lots) -> Iterator[tuple[str, Mask]]:
        """Each rule for a first task, with who passes it. A cell passes if a host of it may."""
        fleet, demand, shape = self.fleet, self.demand, self.demand.shape
        kind = lots.traits[:, KIND]
        yield OTHERS, self.standing(lots) != FOREIGN
        if len(fleet.closures) > 1:
            closed = lots.traits[:, CLOSED]
            for code in sorted(set(closed[closed > 0].tolist())):
                yield f"are {fleet.closures.values[code]}", closed != code
        if demand.driver is not None:
            yield (
                f"lack the {demand.driver} driver",
                fleet.kinds.with_driver(demand.driver).take(kind),
            )
        for label in self.required:
            yield f"lack {label.text}", label.on(lots)
        if shape.gpu:
            models = (
                f"a GPU of model {' or '.join(shape.gpu_models)}" if shape.gpu_models else "a GPU"
            )
            yield f"lack {models}", fleet.kinds.with_gpus(shape.gpu_models).take(kind)
        for rule, column, amount in self._needs:
            yield rule, lots.room[:, column] >= amount
        if lots.are_hosts:
            for reason, rows in self._refused.items():
                yield reason, ~np.isin(lots.ids, rows)

    def passing(self, lots: Lots) -> Lots:
        if not len(lots.ids):
            return lots
        passed = np.ones(len(lots.ids), bool)
        for _, passes in self.checks(lots):
            passed &= passes
        return lots.where(passed)

    def limits(self, lots: Lots) -> Iterator[tuple[str, Ints]]:
        """Each rule that limits the number of tasks on a host, with that number."""
        for rule, column, amount in self._needs:
            if column != GPU_PART:
                yield rule, lots.room[:, column] // amount
            elif lots.are_hosts:
                yield rule, (self.fleet.gpu_room.take(lots.ids, 0) // amount).sum(1)
        if self.demand.max_per_host is not None and lots.are_hosts:
            yield "are at max_per_host", self.demand.max_per_host - self.present.host.of(lots.ids)

    def capacity(self, lots: Lots) -> Ints:
        """How many of the tasks each host could take, its rack aside."""
        capacity: Ints = np.full(len(lots.ids), self.demand.count)
        for _, limit in self.limits(lots):
            np.minimum(capacity, limit, out=capacity)
        np.maximum(capacity, 0, out=capacity)
        return capacity

    def rack_capacity(self, hosts: Lots) -> Ints:
        """How many of the tasks each host's rack may take."""
        if self.demand.max_per_rack is None:
            return np.full(len(hosts.ids), self.demand.count + 1)
        present = self.present.rack.of(hosts.traits[:, RACK])
        capacity: Ints = np.maximum(self.demand.max_per_rack - present, 0)
        return capacity

    def rank(self, lots: Lots) -> Ints:
        profile = self.fleet.profiles.find(self.demand.profile)
        rank: Ints = 2 * self.standing(lots) + WRONG_PROFILE * (lots.traits[:, PROFILE] != profile)
        if not self.demand.shape.gpu:
            rank += NEEDLESS_GPUS * self.has_gpus(lots)
        for label in self.preferred:
            rank += NOT_PREFERRED * ~label.on(lots)
        return rank

    def has_gpus(self, lots: Lots) -> Mask:
        return self.fleet.kinds.with_gpus().take(lots.traits[:, KIND])

    @cached_property
    def _needs(self) -> list[tuple[str, int, int]]:
        shape = self.demand.shape
        needs = [
            (_NO_GPU, GPU_PART, shape.gpu)
            if shape.gpu < WHOLE_GPU
            else (_NO_GPU, GPUS, gpus_needed(shape)),
            (_NO_CPU, CPU, shape.cpu),
            (_NO_MEMORY, MEMORY, shape.memory),
            (_NO_DISK, DISK, shape.disk),
        ]
        return [(rule, column, amount) for rule, column, amount in needs if amount > 0]

    def _label(self, key: str, value: str) -> _Label:
        fleet, text = self.fleet, f"{key}={value}"
        if key == "datacenter":
            return _Label(text, DOMAIN, fleet.places.domains_in(value))
        if key == "power_domain":
            return _Label(text, DOMAIN, fleet.places.domains_named(value))
        if key == "rack":
            racks = np.zeros(len(fleet.places.racks), bool)
            racks[fleet.places.racks_named(value)] = True
            rows = racks.take(fleet.traits[: len(fleet.names), RACK]).nonzero()[0]
            return _Label(text, RACK, racks, fleet.present(rows))
        if (rare := fleet.kinds.rows_with_rare(key, value)) is not None:
            return _Label(text, KIND, np.zeros(0, bool), fleet.present(rare))
        return _Label(text, KIND, fleet.kinds.with_label(key, value))
