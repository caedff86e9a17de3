"""Assigns tasks one at a time, each to the best host in the place with the fewest tasks.

Four levels of heaps, for zones, areas, racks and hosts, keep each step logarithmic. An entry is a
sort key that ends in the position of the best host below it.
"""

from collections import defaultdict
from heapq import heapify, heappop, heapreplace
from typing import Any

import numpy as np

from .model import Choice
from .rules import FREE, NEEDLESS_GPUS, WASTEFUL, Candidates, Rules
from .tables import CPU, DOMAIN, GPUS, KIND, MEMORY, RACK, WHOLE_GPU, Floats, Ints, Mask, noise

# A pool with no host quota claims a free host if its own would strand this much more GPU.
_WORTH_A_CLAIM = WHOLE_GPU // 10
# With `host` in the spread, one task on a host outweighs any rank.
_PER_TASK = 1 << 32
# Costs are whole numbers plus noise below one. Hosts this close in fullness count as equal.
_FULLNESS_STEPS = 16
_GPU_STEPS = 1000

_Entry = tuple[Any, ...]


class Plan:
    """Places as many of the demand's tasks as fit on some hosts that have passed its checks."""

    def __init__(self, rules: Rules, hosts: Candidates) -> None:
        self._rules, self.hosts = rules, hosts
        demand = rules.demand
        self.choices: list[Choice] = []
        self.placed: Ints = np.zeros(len(hosts.ids), np.int64)
        # Hosts that got a task although their area has an emptier rack.
        self.crowded: Mask = np.zeros(len(hosts.ids), bool)
        self.needs_claim: Mask = rules.ownership(hosts) >= FREE
        self.claims_left = demand.count if demand.claimable is None else demand.claimable
        self.capacity = rules.capacity(hosts)
        self.rack_capacity = rules.rack_capacity(hosts)
        self._not_failing = np.ones(len(hosts.ids), bool)
        if len(rules.failing):
            self._not_failing = ~np.isin(hosts.ids, rules.failing)
        usable = (self.capacity > 0) & (self.rack_capacity > 0)
        if self.claims_left <= 0:
            usable &= ~self.needs_claim
        if not usable.any():
            return
        self._score()
        if demand.count == 1:
            self._place_one(usable.nonzero()[0])
        else:
            self._place_many(usable)

    def rack_room(self) -> Ints:
        """How many more tasks each host's rack may take."""
        if self._rules.demand.max_per_rack is None:
            return self.rack_capacity
        _, rack = np.unique(self.hosts.traits[:, RACK], return_inverse=True)
        return self.rack_capacity - np.bincount(rack, self.placed).astype(np.int64)[rack]

    def spare(self) -> Mask:
        """Unused hosts that could take a task, ignoring quota, and are as good as any of their
        rank.
        """
        spare: Mask = (
            self._not_failing & (self.placed == 0) & (self.capacity > 0) & (self.rack_room() > 0)
        )
        if self._rules.demand.spread:
            spare &= self._rules.staying.host.of(self.hosts.ids) == 0
        return spare

    def _score(self) -> None:
        rules, hosts = self._rules, self.hosts
        fleet, demand = rules.fleet, rules.demand
        self._rank = rules.rank(hosts)
        self._has_gpus = rules.has_gpus(hosts)
        self._noise = noise(hosts.ids, fleet.seed) / 0x10000
        self._gpu_room: dict[int, list[int]] = {}
        self._costs: dict[tuple[int, ...], tuple[float, bool]] = {}
        self._tolerated = np.inf
        with_gpus = self._has_gpus.nonzero()[0]
        cost = np.empty(len(hosts.ids)) if len(with_gpus) == len(hosts.ids) else self._emptiness()
        if len(with_gpus):
            self._waste = fleet.waste()
            part = hosts.where(self._has_gpus)
            gpu_room = fleet.gpu_room.take(part.ids, 0)
            estimate = self._waste.judge(demand.shape, part.traits[:, KIND], part.room, gpu_room)
            cost[with_gpus] = np.rint(estimate.cost * _GPU_STEPS)
            on_free = estimate.stranded[self.needs_claim[with_gpus]]
            if demand.claimable is None and len(on_free):
                self._tolerated = max(on_free.min(), 0) + _WORTH_A_CLAIM
                self._rank[with_gpus] += WASTEFUL * (estimate.stranded > self._tolerated)
        self._cost = cost + self._noise

        staying, domain = rules.staying, hosts.traits[:, DOMAIN]
        self._zone, self._area = rules.zone.take(domain), rules.area.take(domain)
        # The job's tasks in each host's zone, area and rack, and on the host.
        self._tasks = [np.zeros(len(domain), np.int64)] * 4
        if demand.staying and demand.spread:
            self._tasks = [
                staying.within(rules.zone)[self._zone],
                staying.within(rules.area)[self._area],
                staying.rack.of(hosts.traits[:, RACK]) * ("rack" in demand.spread),
                staying.host.of(hosts.ids),
            ]
            self._rank += self._tasks[3] * (_PER_TASK * ("host" in demand.spread))

    def _emptiness(self) -> Floats:
        """Best fit: the shares of a host's CPU and memory that the task would leave."""
        shape, room = self._rules.demand.shape, self.hosts.room
        size = np.maximum(self._rules.fleet.size.take(self.hosts.ids, 0), 1)
        left = (room[:, CPU] - shape.cpu) / size[:, CPU] + (room[:, MEMORY] - shape.memory) / size[
            :, MEMORY
        ]
        steps: Floats = np.rint(left * _FULLNESS_STEPS)
        return steps

    def _place_one(self, usable: Ints) -> None:
        """What `_assign` would choose, without building its heaps."""
        zone, area, rack, host = self._tasks
        keys: list[Mask | Ints | Floats] = [~self._not_failing, self._rank, self._cost]
        if self._rules.demand.staying:
            keys = [~self._not_failing, zone, area, self._rank, rack, host, self._cost]
        for key in keys:
            values = key[usable]
            usable = usable[values == values.min()]
        best = int(usable[0])
        self.placed[best] = 1
        self.claims_left -= int(self.needs_claim[best])
        self.choices.append(self._choose(best, int(self.hosts.ids[best])))
        if rack[best]:
            self.crowded[best] = rack[best] > area[best] // self._racks_in_area()[best]

    def _place_many(self, usable: Mask) -> None:
        racks = self.hosts.traits[:, RACK].tolist()
        self._in_zone = dict(zip(self._zone.tolist(), self._tasks[0].tolist(), strict=True))
        self._in_area = dict(zip(self._area.tolist(), self._tasks[1].tolist(), strict=True))
        self._in_rack = dict(zip(racks, self._tasks[2].tolist(), strict=True))
        self._rack_room = dict(zip(racks, self.rack_capacity.tolist(), strict=True))
        self._entries: list[_Entry] = list(
            zip(
                self._rank.tolist(),
                self._tasks[3].tolist(),
                self._cost.tolist(),
                range(len(racks)),
                strict=True,
            )
        )
        for allowed in (usable & self._not_failing, usable & ~self._not_failing):
            # `_assign` stops when the quota runs out. Then continue without the hosts that need a
            # claim.
            while len(self.choices) < self._rules.demand.count:
                hosts = allowed & (self.placed < self.capacity)
                if self.claims_left <= 0:
                    hosts &= ~self.needs_claim | (self.placed > 0)
                if not self._assign(hosts.nonzero()[0].tolist()):
                    break

    def _assign(self, hosts: list[int]) -> bool:
        """Places tasks until they, the hosts or the quota run out. True in the last case."""
        demand = self._rules.demand
        zone_of, area_of = self._zone.tolist(), self._area.tolist()
        rack_of, rows = self.hosts.traits[:, RACK].tolist(), self.hosts.ids.tolist()
        in_zone, in_area, in_rack = self._in_zone, self._in_area, self._in_rack
        entries, rack_room = self._entries, self._rack_room

        racks: defaultdict[int, list[_Entry]] = defaultdict(list)
        areas: defaultdict[int, list[_Entry]] = defaultdict(list)
        zones: defaultdict[int, list[_Entry]] = defaultdict(list)
        for host in hosts:
            racks[rack_of[host]].append(entries[host])
        for rack, heap in racks.items():
            if rack_room[rack] > 0:
                heapify(heap)
                rank, tasks, cost, host = heap[0]
                areas[area_of[host]].append((rank, in_rack[rack], tasks, cost, host))
        for area, heap in areas.items():
            heapify(heap)
            zones[zone_of[heap[0][-1]]].append((in_area[area], *heap[0]))
        for heap in zones.values():
            heapify(heap)
        top = sorted((in_zone[zone], *heap[0]) for zone, heap in zones.items())

        placed, capacity = self.placed.tolist(), self.capacity.tolist()
        needs_claim, has_gpus = self.needs_claim.tolist(), self._has_gpus.tolist()
        racks_in_area = self._racks_in_area().tolist()
        host_step, rack_step = int(bool(demand.spread)), int("rack" in demand.spread)
        rank_step = _PER_TASK * ("host" in demand.spread)
        wanted, quota_ran_out = demand.count - len(self.choices), False
        while top and wanted and not quota_ran_out:
            host = top[0][-1]
            zone, area, rack = zone_of[host], area_of[host], rack_of[host]
            self.choices.append(self._choose(host, rows[host]))
            wanted -= 1
            if needs_claim[host] and not placed[host]:
                self.claims_left -= 1
                quota_ran_out = self.claims_left == 0
            piling_up = needs_claim[host] and placed[host]
            if not piling_up and in_rack[rack] > in_area[area] // racks_in_area[host]:
                self.crowded[host] = True
            placed[host] += 1
            in_zone[zone] += 1
            in_area[area] += 1
            in_rack[rack] += rack_step
            rack_room[rack] -= 1

            heap = racks[rack]
            if placed[host] < capacity[host]:
                rank, tasks, cost, _ = entries[host]
                # The host is now the pool's own, and has its profile.
                rank += rank_step - rank % NEEDLESS_GPUS
                if has_gpus[host]:
                    cost, wasteful = self._judge_again(host, placed[host])
                    rank += WASTEFUL * wasteful
                entries[host] = (rank, tasks + host_step, cost, host)
                heapreplace(heap, entries[host])
            else:
                heappop(heap)
            if heap and rack_room[rack]:
                rank, tasks, cost, best = heap[0]
                heapreplace(areas[area], (rank, in_rack[rack], tasks, cost, best))
            else:
                heappop(areas[area])
            _refresh(zones[zone], in_area[area], areas[area])
            _refresh(top, in_zone[zone], zones[zone])
        self.placed[:] = placed
        return quota_ran_out

    def _racks_in_area(self) -> Ints:
        racks = np.bincount(self._rules.area, self._rules.fleet.places.rack_count)
        return racks.astype(np.int64)[self._area]

    def _choose(self, host: int, row: int) -> Choice:
        fleet, shape = self._rules.fleet, self._rules.demand.shape
        if not shape.gpu:
            return Choice(fleet.names[row])
        gpu_room = self._gpus_of(host)
        gpus = self._waste.gpus_for(shape, gpu_room)
        for gpu in gpus:
            gpu_room[gpu] -= min(shape.gpu, WHOLE_GPU)
        return Choice(fleet.names[row], gpus)

    def _gpus_of(self, host: int) -> list[int]:
        if host not in self._gpu_room:
            self._gpu_room[host] = self._rules.fleet.gpu_room[self.hosts.ids[host]].tolist()
        return self._gpu_room[host]

    def _judge_again(self, host: int, placed: int) -> tuple[float, bool]:
        """A GPU host's cost after it took some tasks, and whether one more would be wasteful."""
        shape, gpu_room = self._rules.demand.shape, self._gpus_of(host)
        kind, room = int(self.hosts.traits[host, KIND]), self.hosts.room[host].tolist()
        room[CPU] -= placed * shape.cpu
        room[MEMORY] -= placed * shape.memory
        room[GPUS] = gpu_room.count(WHOLE_GPU)
        state = (kind, room[CPU], room[MEMORY], *gpu_room)
        if state not in self._costs:
            cost, stranded = self._waste.judge(
                shape, np.array([kind]), np.array([room]), np.array([gpu_room])
            )
            self._costs[state] = round(cost[0] * _GPU_STEPS), bool(stranded[0] > self._tolerated)
        steps, wasteful = self._costs[state]
        return steps + float(self._noise[host]), wasteful


def _refresh(heap: list[_Entry], tasks: int, below: list[_Entry]) -> None:
    """Updates a heap's first entry, whose place has just taken a task."""
    if below:
        heapreplace(heap, (tasks, *below[0]))
    else:
        heappop(heap)
