"""One demand's hard rules and preferences, applied to many hosts or cells at once."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from ...schemas.features import describe_feature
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

# A host's ownership, as seen by the pool. FREE and LENT hosts count against its quota if used.
OWN, IDLE, FREE, LENT, FOREIGN = range(5)
# A host's rank is the sum of these penalties and twice its ownership. Lower is better.
WRONG_PROFILE, WASTEFUL, NEEDLESS_GPUS, NOT_PREFERRED = 1, 16, 32, 64

OTHERS = "belong to other entitlements"
OVER_QUOTA = "are beyond the quota"
RACK_IS_FULL = "are in a rack at max_per_rack"
_NO_GPU, _NO_CPU, _NO_MEMORY, _NO_DISK = "lack free GPUs", "lack CPU", "lack memory", "lack disk"


class Candidates(NamedTuple):
    """Hosts, or cells of the index. A cell has the most room of any of its hosts, and no rack."""

    ids: Ints
    traits: Ints
    room: Ints
    are_hosts: bool

    def where(self, keep: Mask) -> "Candidates":
        kept = keep.nonzero()[0]
        if len(kept) == len(keep):
            return self
        return Candidates(
            self.ids[kept], self.traits.take(kept, 0), self.room.take(kept, 0), self.are_hosts
        )


class _Label(NamedTuple):
    """Which hosts have a label: a lookup table for one column of traits, or a list of rows."""

    text: str
    column: int
    table: Mask
    rows: Ints | None = None

    def on(self, candidates: Candidates) -> Mask:
        if self.rows is None:
            return self.table.take(candidates.traits[:, self.column])
        return np.isin(candidates.ids, self.rows) & candidates.are_hosts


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
        """Counts tasks by zone or by area. `places` maps each power domain to its zone or area."""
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

        ownerships = dict.fromkeys(fleet.owners.of_user.get(demand.pool, ()), OWN)
        ownerships[fleet.owners.FREE] = FREE
        if demand.opportunistic:
            ownerships |= dict.fromkeys(fleet.owners.of_lender.values(), LENT)
        if demand.pool in fleet.owners.of_lender:
            ownerships[fleet.owners.of_lender[demand.pool]] = IDLE
        self.owners = list(ownerships)
        self._ownership = np.full(len(fleet.owners.codes), FOREIGN)
        self._ownership[self.owners] = list(ownerships.values())

        # Tasks are spread first over zones, then over areas. A zone is a data center and an area is
        # a power domain, if the job spreads over those. Both arrays are indexed by power domain.
        datacenter = fleet.places.datacenter
        self.zone = datacenter * ("datacenter" in demand.spread)
        self.area = np.arange(len(datacenter)) if "power_domain" in demand.spread else self.zone

    def hosts(self, rows: Ints) -> Candidates:
        return Candidates(
            rows, self.fleet.traits.take(rows, 0), self._room(self.fleet.room, rows), True
        )

    def cells(self, cells: Ints) -> Candidates:
        index = self.fleet.index
        return Candidates(
            cells, index.traits.take(cells, 0), self._room(index.most_room, cells), False
        )

    def _room(self, table: Ints, rows: Ints) -> Ints:
        room = table.take(rows, 0)
        if self.demand.huge_pages:
            room[:, MEMORY] = np.maximum(room[:, MEMORY] - self.demand.huge_pages, 0)
        return room

    def ownership(self, candidates: Candidates) -> Ints:
        return self._ownership.take(candidates.traits[:, OWNER])

    def checks(self, candidates: Candidates) -> Iterator[tuple[str, Mask]]:
        """Yields each rule with a mask of who passes. A cell passes if any of its hosts might."""
        fleet, demand, shape = self.fleet, self.demand, self.demand.shape
        kind = candidates.traits[:, KIND]
        yield OTHERS, self.ownership(candidates) != FOREIGN
        if len(fleet.closures) > 1:
            closed = candidates.traits[:, CLOSED]
            for code in sorted(set(closed[closed > 0].tolist())):
                yield f"are {fleet.closures.values[code]}", closed != code
        # Before the driver, because a feature's message says what a host needs.
        for feature in sorted(demand.features):
            yield f"lack {describe_feature(feature)}", fleet.kinds.with_feature(feature).take(kind)
        if demand.driver is not None:
            yield (
                f"lack the {demand.driver} driver",
                fleet.kinds.with_driver(demand.driver).take(kind),
            )
        for label in self.required:
            yield f"lack {label.text}", label.on(candidates)
        if shape.gpu:
            models = (
                f"a GPU of model {' or '.join(shape.gpu_models)}" if shape.gpu_models else "a GPU"
            )
            yield f"lack {models}", fleet.kinds.with_gpus(shape.gpu_models).take(kind)
        for rule, column, amount in self._needs:
            yield rule, candidates.room[:, column] >= amount
        if candidates.are_hosts:
            for reason, rows in self._refused.items():
                yield reason, ~np.isin(candidates.ids, rows)

    def passing(self, candidates: Candidates) -> Candidates:
        if not len(candidates.ids):
            return candidates
        passed = np.ones(len(candidates.ids), bool)
        for _, passes in self.checks(candidates):
            passed &= passes
        return candidates.where(passed)

    def limits(self, candidates: Candidates) -> Iterator[tuple[str, Ints]]:
        """Each rule that limits the number of tasks on a host, with that number."""
        for rule, column, amount in self._needs:
            if column != GPU_PART:
                yield rule, candidates.room[:, column] // amount
            elif candidates.are_hosts:
                yield rule, (self.fleet.gpu_room.take(candidates.ids, 0) // amount).sum(1)
        if self.demand.max_per_host is not None and candidates.are_hosts:
            yield (
                "are at max_per_host",
                self.demand.max_per_host - self.present.host.of(candidates.ids),
            )

    def capacity(self, candidates: Candidates) -> Ints:
        """How many of the tasks each host could take, ignoring max_per_rack."""
        capacity: Ints = np.full(len(candidates.ids), self.demand.count)
        for _, limit in self.limits(candidates):
            np.minimum(capacity, limit, out=capacity)
        np.maximum(capacity, 0, out=capacity)
        return capacity

    def rack_capacity(self, hosts: Candidates) -> Ints:
        """How many of the tasks each host's rack may take."""
        if self.demand.max_per_rack is None:
            return np.full(len(hosts.ids), self.demand.count + 1)
        present = self.present.rack.of(hosts.traits[:, RACK])
        capacity: Ints = np.maximum(self.demand.max_per_rack - present, 0)
        return capacity

    def rank(self, candidates: Candidates) -> Ints:
        profile = self.fleet.profiles.find(self.demand.profile)
        rank: Ints = 2 * self.ownership(candidates) + WRONG_PROFILE * (
            candidates.traits[:, PROFILE] != profile
        )
        if not self.demand.shape.gpu:
            rank += NEEDLESS_GPUS * self.has_gpus(candidates)
        for label in self.preferred:
            rank += NOT_PREFERRED * ~label.on(candidates)
        return rank

    def has_gpus(self, candidates: Candidates) -> Mask:
        return self.fleet.kinds.with_gpus().take(candidates.traits[:, KIND])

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
