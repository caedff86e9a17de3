"""Picks a few hundred hosts to plan on, and checks afterwards that they were enough.

Candidates are grouped by the area that they are in. The list takes each group's best-ranked hosts,
a few more than its share of the tasks needs. If the plan leaves one of them unused, the group's
other hosts could not have improved its spread or rank. Otherwise that group's list is lengthened,
and the plan is made again.
"""

import numpy as np

from .rules import FREE, NEEDLESS_GPUS, Candidates, Rules
from .spread import Plan
from .tables import CPU, DOMAIN, MEMORY, Ints, Mask, magnitude, noise, run_starts, sum_before

# Up to this many hosts, planning on all is cheaper than making a shortlist. The limit is higher for
# a single task, which needs no heaps.
TAKE_ALL, TAKE_ALL_FOR_ONE = 128, 2048
# Beyond this many hosts, a list is not lengthened only to find emptier racks.
_RACK_SEARCH = 4096
_GROWTH = 4


class Shortlist:
    """Call `hosts`, plan on them, and repeat while `lengthen` says so."""

    def __init__(self, rules: Rules, hosts: Candidates, cells: Candidates) -> None:
        """`hosts` and `cells` have passed the rules' checks."""
        self._rules = rules
        demand, fleet = rules.demand, rules.fleet
        # Cells do not record rare labels, so hosts that have one are also listed individually.
        rare = [label.rows for label in rules.preferred if label.rows is not None]
        self._overlaps = bool(rare and len(cells.ids))
        if self._overlaps:
            hosts = rules.passing(rules.hosts(np.unique(np.concatenate([hosts.ids, *rare]))))
        if demand.claimable is not None and demand.claimable <= 0:
            hosts, cells = (
                candidates.where(rules.ownership(candidates) < FREE)
                for candidates in (hosts, cells)
            )
        few = TAKE_ALL_FOR_ONE if demand.count == 1 else TAKE_ALL
        self._everyone = hosts if not len(cells.ids) and len(hosts.ids) <= few else None
        if self._everyone is not None:
            return
        self._split = demand.claimable is not None and demand.claimable < demand.count

        parts = (hosts, cells)
        ids = np.concatenate([candidates.ids for candidates in parts])
        group = np.concatenate([self._group_of(candidates) for candidates in parts])
        rank = np.concatenate([rules.rank(candidates) for candidates in parts])
        fit = np.concatenate([self._fit(candidates) for candidates in parts])
        tie_break = noise(ids, fleet.seed)
        order = np.argsort(((group * (int(rank.max()) + 1) + rank) << 7 | fit) << 16 | tie_break)
        self._ids, self._rank, self._tie_break = ids[order], rank[order], tie_break[order]
        self._is_cell = order >= len(hosts.ids)
        lengths = [np.ones(len(hosts.ids), np.int64), fleet.index.length[cells.ids]]
        self._length = np.concatenate(lengths)[order]
        self._has_gpus = np.concatenate([rules.has_gpus(candidates) for candidates in parts])[order]
        starts = run_starts(group[order])
        self._before = sum_before(self._length, starts)
        # From here on, groups are numbered by their position in `_groups`.
        self._group = np.cumsum(starts) - 1
        self._first = starts.nonzero()[0]
        self._groups = group[order[self._first]]
        self._size = np.add.reduceat(self._length, self._first)
        domain = np.concatenate([candidates.traits[:, DOMAIN] for candidates in parts])[
            order[self._first]
        ]
        self._set_sizes(domain)

    def hosts(self) -> Candidates:
        """The hosts on the list that pass the rules' checks."""
        if self._everyone is not None:
            return self._everyone
        rules = self._rules
        self._listed = self._position < self._groups_per_zone
        width = self._width * self._listed
        counts = np.minimum(np.maximum(width[self._group] - self._before, 0), self._length)
        # The rank of the best host left out of each group.
        taken_whole = np.add.reduceat((counts == self._length).astype(np.intp), self._first)
        self._is_cut = self._listed & (width < self._size)
        self._cut_rank = self._rank[self._first + taken_whole * self._is_cut]
        if self._has_gpus.any():
            counts = np.maximum(counts, self._gpu_sample())
        cells = (self._is_cell & (counts > 0)).nonzero()[0]
        sampled = rules.fleet.index.sample(self._ids[cells], counts[cells], self._tie_break[cells])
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
        too_short = ~some(spare & (rank <= self._cut_rank[group]))
        if len(group) < _RACK_SEARCH:
            too_short |= some(plan.crowded & (rank >= self._cut_rank[group]))
        too_short &= self._is_cut
        self._width[too_short] *= _GROWTH
        if self._listed.all():
            return bool(too_short.any())
        # A zone has enough groups listed if one of them has a usable host in an area that got no
        # task.
        used_areas = self._groups[some(plan.placed > 0)] >> 1
        unused = some(spare) & ~np.isin(self._groups >> 1, used_areas)
        short = ~self._listed & ~np.isin(self._zone, self._zone[unused])
        if short.any():
            self._groups_per_zone *= _GROWTH
        return bool(too_short.any() or short.any())

    def _group_of(self, candidates: Candidates) -> Ints:
        # If the quota may run out, hosts that need a claim must not push others off the list.
        group = self._rules.area.take(candidates.traits[:, DOMAIN]) << 1
        return group | (self._rules.ownership(candidates) >= FREE) if self._split else group

    def _fit(self, candidates: Candidates) -> Ints:
        """A 7-bit sort key: fullest first, but cells in which some hosts may lack room go last."""
        shape, room = self._rules.demand.shape, candidates.room
        fit = magnitude(room[:, CPU])
        if candidates.are_hosts:
            return fit
        return fit + 64 * ((room[:, CPU] < 2 * shape.cpu) | (room[:, MEMORY] < 2 * shape.memory))

    def _set_sizes(self, domain: Ints) -> None:
        """Sets how many groups of a zone are listed, in what order, and how many hosts of each."""
        rules, count = self._rules, self._rules.demand.count
        zone = rules.zone[domain]
        per_zone = -(-count // np.count_nonzero(np.bincount(zone)))
        self._zone = zone << 1 | self._groups & 1
        self._width = 2 * -(-per_zone // np.bincount(self._zone)[self._zone]) + 2
        self._groups_per_zone = per_zone + 2
        staying = rules.staying.within(rules.area)[self._groups >> 1]
        order = np.lexsort(
            (self._tie_break[self._first], self._rank[self._first], staying, self._zone)
        )
        self._position = np.empty_like(order)
        self._position[order] = sum_before(np.ones_like(order), run_starts(self._zone[order]))

    def _gpu_sample(self) -> Mask:
        """Samples one host from many GPU candidates, because rank does not show how tasks pack."""
        close = self._rank // NEEDLESS_GPUS <= (self._cut_rank // NEEDLESS_GPUS)[self._group]
        wanted: Mask = self._has_gpus & close & self._is_cut[self._group]
        budget = TAKE_ALL_FOR_ONE // (1 if self._rules.demand.count == 1 else 4)
        return wanted & (self._tie_break * np.count_nonzero(wanted) < budget << 16)
