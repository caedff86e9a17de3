"""A model of the fleet in arrays, on which moves are tried. Hosts, tasks and jobs are indexes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from ...schemas.errors import BadInput
from .model import Cause, HostLoad, JobRules, Move, PowerLimit, Score, Settings, TaskLoad

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

LEVELS = ("datacenter", "power_domain", "rack", "host")
DATACENTER, POWER_DOMAIN, RACK, HOST = range(4)
METRICS = ("CPU", "network")
CPU = 0
FREE = -1
# Smaller differences are rounding noise.
TINY = 1e-9


def _codes(keys: Iterable[Hashable]) -> list[int]:
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, len(seen)) for key in keys]


def _table(columns: Iterable[Sequence[float]], width: int) -> Floats:
    return np.array(list(columns), float).reshape(-1, width).T.copy()


class FleetModel:
    """Arrays of several resources have one row for each, and a column for each host or task."""

    def __init__(
        self,
        hosts: Sequence[HostLoad],
        jobs: Sequence[JobRules],
        tasks: Sequence[TaskLoad],
        claimable: Mapping[str, int | None],
        power_limits: Sequence[PowerLimit],
        settings: Settings,
    ) -> None:
        self.hosts = [load.host for load in hosts]
        self.jobs, self.tasks, self.settings = jobs, tasks, settings
        self.rows = {host.name: row for row, host in enumerate(self.hosts)}
        self.moves: list[Move] = []
        self.budget = settings.max_moves
        self._read_hosts(hosts, claimable)
        self._read_tasks()
        self._read_power(hosts, power_limits)
        self._set_heat_limits()

    def _read_hosts(self, loads: Sequence[HostLoad], claimable: Mapping[str, int | None]) -> None:
        hosts = self.hosts
        owners = [host.user or host.lender for host in hosts]
        self.pools = sorted({job.pool for job in self.jobs} | {name for name in owners if name})
        code = {name: number for number, name in enumerate(self.pools)}
        self.pool_of = [code[job.pool] for job in self.jobs]
        self.owner = np.array([code[name] if name else FREE for name in owners], np.int64)
        allowed = (claimable.get(name, 0) for name in self.pools)
        self.claimable = [math.inf if number is None else number for number in allowed]
        self.open = np.array([not host.closed for host in hosts], bool)
        self.pinned = np.array([load.pinned for load in loads], bool)
        self.swappable = np.array([load.swappable for load in loads], bool)
        self.size = _table(((h.cpu, h.memory, h.disk) for h in hosts), 3)
        self.room = self.size - _table(((h.cpu_used, h.memory_used, h.disk_used) for h in hosts), 3)
        capacity = _table(((load.host.cpu, load.network) for load in loads), 2)
        # Turns a load into a share of the host. 0 where the capacity is unknown.
        self.per_unit = 1 / np.where(capacity > 0, capacity, np.inf)
        paths = [(h.datacenter, h.power_domain, h.rack, h.name) for h in hosts]
        self.place = np.array([_codes(p[: level + 1] for p in paths) for level in range(4)], int)

    def _read_tasks(self) -> None:
        tasks, size = self.tasks, len(self.hosts)
        job_rows = {job.name: row for row, job in enumerate(self.jobs)}
        try:
            self.at = np.array([self.rows[task.host] for task in tasks], np.int64)
            self.job = np.array([job_rows[task.job] for task in tasks], np.int64)
        except KeyError as error:
            raise BadInput(f"a task names {error}, which is no known host or job") from None
        shapes = [task.shape for task in tasks]
        self.request = np.array(
            [[s.cpu for s in shapes], [s.memory for s in shapes], [s.disk for s in shapes]], float
        )
        self.load = np.array([[t.cpu for t in tasks], [t.network for t in tasks]], float)
        known = np.isfinite(self.load) & (self.load >= 0)
        self.load = np.where(known, self.load, self.request[CPU] * np.array([[1], [0]]))
        self.system = np.array([job.system for job in self.jobs], bool)[self.job]
        self.movable = np.array([task.movable and not task.shape.gpu for task in tasks], bool)
        self.movable &= known[CPU] & ~self.system & self.open[self.at]
        self.movable &= self.owner[self.at] == np.array(self.pool_of, np.int64)[self.job]
        self.use = self.per_unit * [np.bincount(self.at, load, size) for load in self.load]
        self.population = np.bincount(self.at[~self.system], minlength=size)
        # Where each task was at the start. Its reservation stays there until it has exited.
        self.origin = self.at.copy()
        self.tasks_on = _groups(self.at, size)
        self.tasks_of = _groups(self.job, len(self.jobs))
        self.port_users: dict[int, list[int]] = {}
        for row, job in enumerate(self.jobs):
            for port in job.ports:
                self.port_users.setdefault(port, []).append(row)
        self._eligible: dict[int, Mask] = {}

    def _read_power(self, loads: Sequence[HostLoad], limits: Sequence[PowerLimit]) -> None:
        idle, peak, pushed = _table(
            ((h.idle_watts, h.peak_watts, math.nan if h.watts is None else h.watts) for h in loads),
            3,
        )
        self.watts_range = np.maximum(peak - idle, 0.0)
        estimate = idle + self.watts_range * np.minimum(self.use[CPU], 1.0)
        watts = np.where(np.isfinite(pushed) & (pushed >= 0), pushed, estimate)
        # For each level, each domain's watts above its limit (negative if under it).
        self.over: dict[int, Floats] = {}
        for level in (POWER_DOMAIN, RACK):
            allowed: dict[tuple[str | None, str], float] = {
                (limit.datacenter, limit.name): limit.watts
                for limit in limits
                if limit.level == LEVELS[level]
            }
            if allowed:
                over = np.bincount(self.place[level], watts).astype(float)
                for domain, row in enumerate(np.unique(self.place[level], return_index=True)[1]):
                    datacenter, name = self.hosts[row].datacenter, self.name(level, row)
                    anywhere = allowed.get((None, name), math.inf)
                    over[domain] -= allowed.get((datacenter, name), anywhere)
                self.over[level] = over

    def _set_heat_limits(self) -> None:
        """Each pool's limit for each metric. The last column is for hosts without an owner."""
        settings, pools = self.settings, len(self.pools)
        self.pool_limit = np.full((len(METRICS), pools + 1), settings.saturated)
        busy = self.open & (self.owner != FREE) & (self.population > 0)
        for metric, (use, per_unit) in enumerate(zip(self.use, self.per_unit, strict=True)):
            counted = busy & (per_unit > 0)
            owner, capacity = self.owner[counted], 1 / per_unit[counted]
            total = np.maximum(np.bincount(owner, capacity, pools), TINY)
            mean = np.bincount(owner, use[counted] * capacity, pools) / total
            self.pool_limit[metric, :pools] = np.clip(
                mean * (1 + settings.over_mean), settings.calm, settings.saturated
            )

    def name(self, level: int, host: int) -> str:
        return str(getattr(self.hosts[host], "name" if level == HOST else LEVELS[level]))

    def eligible(self, job: int) -> Mask:
        names = self.jobs[job].eligible
        if names is None:
            return self.open
        if job not in self._eligible:
            mask = np.zeros(len(self.hosts), bool)
            mask[[self.rows[name] for name in names if name in self.rows]] = True
            self._eligible[job] = mask & self.open
        return self._eligible[job]

    def movable_on(self, host: int) -> Ints:
        tasks = self.tasks_on[host]
        return np.compress(self.movable[tasks], tasks)

    def vacatable(self, host: int) -> bool:
        """Whether the host would be empty once its movable tasks had left."""
        tasks = self.tasks_on[host]
        reserved = self.size[:, host] - self.room[:, host]
        return bool(
            self.open[host]
            and not self.pinned[host]
            and (self.movable[tasks] | self.system[tasks]).all()
            and (reserved <= self.request[:, tasks].sum(axis=1)).all()
        )

    def spread_levels(self, job: int) -> list[int]:
        return [level for level, name in enumerate(LEVELS) if name in self.jobs[job].spread]

    def neighbours(self, hosts: Ints, level: int) -> Ints:
        """For each host, how many entries of `hosts` lie in its domain of that level."""
        place = self.place[level]
        counts: Ints = np.bincount(place[hosts], minlength=len(place))[place]
        return counts

    def excess(self) -> Floats:
        """Each open host's use above its limit."""
        over = self.use - self.pool_limit[:, self.owner]
        return np.where((over > TINY) & self.open, over, 0.0)

    def watts_over(self) -> float:
        return float(sum(np.maximum(over, 0.0).sum() for over in self.over.values()))

    def score(self) -> Score:
        crowding = []
        for level, name in enumerate(LEVELS):
            spread = np.array([name in job.spread for job in self.jobs], bool)[self.job]
            keys = self.job[spread] * len(self.hosts) + self.place[level, self.at[spread]]
            together = np.unique(keys, return_counts=True)[1]
            crowding.append(int((together * (together - 1) // 2).sum()))
        excess = self.excess()
        return Score(
            watts_over=round(self.watts_over(), 6),
            heat=round(float(excess.sum()), 9),
            crowding=tuple(crowding),
            hosts_in_use=int((self.population > 0).sum()),
            hot_hosts=int(excess.any(axis=0).sum()),
        )

    def move(self, task: int, to: int, cause: Cause, reason: str) -> None:
        source, pool = int(self.at[task]), self.pool_of[self.job[task]]
        if self.owner[to] == FREE:
            self.owner[to] = pool
            self.claimable[pool] -= 1
        for host, sign in ((source, -1), (to, 1)):
            before = min(self.use[CPU, host], 1.0)
            self.use[:, host] += sign * self.load[:, task] * self.per_unit[:, host]
            self.population[host] += sign
            watts = (min(self.use[CPU, host], 1.0) - before) * self.watts_range[host]
            for level, over in self.over.items():
                over[self.place[level, host]] += watts
        self.room[:, to] -= self.request[:, task]
        self.at[task], self.movable[task], self.pinned[to] = to, False, True
        self.budget -= 1
        moved = self.tasks[task]
        self.moves.append(
            Move(moved.job, moved.index, moved.host, self.hosts[to].name, cause, reason)
        )

    def trial(self) -> "FleetModel":
        """A copy for trying several moves that make sense only together."""
        other = copy(self)
        changing = ("owner", "claimable", "use", "population", "room", "at", "movable", "pinned")
        for name in (*changing, "moves"):
            setattr(other, name, getattr(self, name).copy())
        other.over = {level: over.copy() for level, over in self.over.items()}
        return other

    def adopt(self, trial: "FleetModel") -> None:
        vars(self).update(vars(trial))


def _groups(keys: Ints, size: int) -> list[Ints]:
    """For each key below `size`, the positions that hold it."""
    ends = np.cumsum(np.bincount(keys, minlength=size))
    return np.split(np.argsort(keys, kind="stable"), ends[:-1])
