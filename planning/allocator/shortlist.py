"""Picks the few hundred hosts worth looking at, and tells afterwards whether they were enough.

Candidates fall into groups, one for each area that the job is spread over. From each group come
its best-ranked hosts, a little more than its share of the tasks. If a plan leaves one of them
unused, the hosts left out could not have made it better in spread or rank. Otherwise the group
gets a longer list and the plan is made again.
"""

import numpy as np

from .rules import FREE, NEEDLESS_GPUS, Lots, Rules
from .spread import Plan
from .tables import CPU, DOMAIN, MEMORY, Ints, Mask, magnitude, noise, run_starts, sum_before

# So few hosts are cheaper to rank than to choose among. One task needs no heaps, so it takes more.
TAKE_ALL, TAKE_ALL_FOR_ONE = 128, 2048
# Beyond this many hosts, a list is not lengthened only to find emptier racks.
_RACK_SEARCH = 4096
_GROWTH = 4


class Shortlist:
    """Call `hosts`, plan on them, and repeat while `lengthen` says so."""

    def __init__(self, rules: Rules, hosts: Lots, cells: Lots) -> None:
        """`hosts` and `cells` have passed the rules' checks."""
        self._rules = rules
        demand, fleet = rules.demand, rules.fleet
        # Cells cannot tell who has a rare label, so those hosts stand for themselves as well.
        rare = [label.rows for label in rules.preferred if label.rows is not None]
        self._overlaps = bool(rare and len(cells.ids))
        if self._overlaps:
            hosts = rules.passing(rules.hosts(np.unique(np.concatenate([hosts.ids, *rare]))))
        if demand.claimable is not None and demand.claimable <= 0:
            hosts, cells = (lots.where(rules.standing(lots) < FREE) for lots in (hosts, cells))
        few = TAKE_ALL_FOR_ONE if demand.count == 1 else TAKE_ALL
        self._everyone = hosts if not len(cells.ids) and len(hosts.ids) <= few else None
        if self._everyone is not None:
            return
        self._split = demand.claimable is not None and demand.claimable < demand.count

        parts = (hosts, cells)
        ids = np.concatenate([lots.ids for lots in parts])
        group = np.concatenate([self._group_of(lots) for lots in parts])
        rank = np.concatenate([rules.rank(lots) for lots in parts])
        fit = np.concatenate([self._fit(lots) for lots in parts])
        dice = noise(ids, fleet.seed)
        order = np.argsort(((group * (int(rank.max()) + 1) + rank) << 7 | fit) << 16 | dice)
        self._ids, self._rank, self._dice = ids[order], rank[order], dice[order]
        self._is_cell = order >= len(hosts.ids)
        lengths = [np.ones(len(hosts.ids), np.int64), fleet.index.length[cells.ids]]
        self._length = np.concatenate(lengths)[order]
        self._has_gpus = np.concatenate([rules.has_gpus(lots) for lots in parts])[order]
        starts = run_starts(group[order])
        self._before = sum_before(self._length, starts)
        # From here on, groups are numbered by their position in `_groups`.
        self._group = np.cumsum(starts) - 1
        self._first = starts.nonzero()[0]
        self._groups = group[order[self._first]]
        self._size = np.add.reduceat(self._length, self._first)
        domain = np.concatenate([lots.traits[:, DOMAIN] for lots in parts])[order[self._first]]
        self._share_out(domain)

    def hosts(self) -> Lots:
        """The hosts on the list that pass the rules' checks."""
        if self._everyone is not None:
            return self._everyone
        rules = self._rules
        self._listed = self._turn < self._groups_per_zone
        width = self._width * self._listed
        counts = np.minimum(np.maximum(width[self._group] - self._before, 0), self._length)
        # The rank of the best host left out of each group.
        taken_whole = np.add.reduceat((counts == self._length).astype(np.intp), self._first)
        self._is_cut = self._listed & (width < self._size)
        self._cut_rank = self._rank[self._first + taken_whole * self._is_cut]
        if self._has_gpus.any():
            counts = np.maximum(counts, self._gpu_sample())
        cells = (self._is_cell & (counts > 0)).nonzero()[0]
        sampled = rules.fleet.index.sample(self._ids[cells], counts[cells], self._dice[cells])
        rows = np.concatenate([self._ids[~self._is_cell & (counts > 0)], sampled])
        return rules.passing(rules.hosts(np.unique(rows) if self._overlaps else rows))

    def lengthen(self, plan: Plan) -> bool:
        """Lengthens the list where hosts that were left out might improve the plan, if anywhere."""
        if self._everyone is not None:
            return False
        hosts, rank = plan.hosts, self._rules.rank(plan.hosts)
        group = self._groups.searchsorted(self._group_of(hosts))

        def some(among: Mask) -> Mask:
            return np.bincount(group[among], minlength=len(self._groups)) > 0

        spare = plan.spare()
        wanting = ~some(spare & (rank <= self._cut_rank[group]))
        if len(group) < _RACK_SEARCH:
            wanting |= some(plan.crowded & (rank >= self._cut_rank[group]))
        wanting &= self._is_cut
        self._width[wanting] *= _GROWTH
        if self._listed.all():
            return bool(wanting.any())
        # A zone has enough groups listed while one of them stands by, in an area that got no task.
        used_areas = self._groups[some(plan.placed > 0)] >> 1
        standing_by = some(spare) & ~np.isin(self._groups >> 1, used_areas)
        short = ~self._listed & ~np.isin(self._zone, self._zone[standing_by])
        if short.any():
            self._groups_per_zone *= _GROWTH
        return bool(wanting.any() or short.any())

    def _group_of(self, lots: Lots) -> Ints:
        # If the quota may run out, hosts that need a claim must not push others off the list.
        group = self._rules.area.take(lots.traits[:, DOMAIN]) << 1
        return group | (self._rules.standing(lots) >= FREE) if self._split else group

    def _fit(self, lots: Lots) -> Ints:
        """Seven bits: the fullest first, but last the cells in which not every host has room."""
        shape, room = self._rules.demand.shape, lots.room
        fit = magnitude(room[:, CPU])
        if lots.are_hosts:
            return fit
        return fit + 64 * ((room[:, CPU] < 2 * shape.cpu) | (room[:, MEMORY] < 2 * shape.memory))

    def _share_out(self, domain: Ints) -> None:
        """Sets how many groups of a zone are listed, in which turn, and how many hosts of each."""
        rules, count = self._rules, self._rules.demand.count
        zone = rules.zone[domain]
        per_zone = -(-count // np.count_nonzero(np.bincount(zone)))
        self._zone = zone << 1 | self._groups & 1
        self._width = 2 * -(-per_zone // np.bincount(self._zone)[self._zone]) + 2
        self._groups_per_zone = per_zone + 2
        staying = rules.staying.within(rules.area)[self._groups >> 1]
        order = np.lexsort((self._dice[self._first], self._rank[self._first], staying, self._zone))
        self._turn = np.empty_like(order)
        self._turn[order] = sum_before(np.ones_like(order), run_starts(self._zone[order]))

    def _gpu_sample(self) -> Mask:
        """One host of each of many lots with GPUs, because rank says little of how tasks pack."""
        close = self._rank // NEEDLESS_GPUS <= (self._cut_rank // NEEDLESS_GPUS)[self._group]
        wanted: Mask = self._has_gpus & close & self._is_cut[self._group]
        budget = TAKE_ALL_FOR_ONE // (1 if self._rules.demand.count == 1 else 4)
        return wanted & (self._dice * np.count_nonzero(wanted) < budget << 16)
