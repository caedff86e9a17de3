"""The packing policy: put a task where it adds least to the GPU capacity expected to go unused.

The expectation is over the tasks submitted so far, and all amounts are thousandths of a GPU.
Steering by the growth of expected waste is the idea of Weng et al., "Beware of Fragmentation"
(USENIX ATC 2023). The estimate itself is this module's own.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .model import Shape
from .tables import CPU, GPUS, MEMORY, WHOLE_GPU, Floats, Ints
from .traits import Kind

# The estimates are rebuilt when the workload or the fleet has grown by this factor.
_STALE_AT = 1.1
_SHAPES_KEPT = 2048
# The chance that a gap stays empty. A gap that fewer than about 1% of tasks fit may never be
# filled.
_NEVER_FILLED = 0.01
# Among about equally wasteful choices, prefer the fuller host and the fuller GPU. _FULLER_GPU must
# outweigh _NEVER_FILLED, which alone would send every task to the emptiest GPU.
_FULLER_HOST = 0.01
_FULLER_GPU = 2 * _NEVER_FILLED


class Workload:
    """The GPU tasks submitted so far, by shape."""

    def __init__(self) -> None:
        self.tasks: Counter[Shape] = Counter()
        self._total = 0
        self._reported = 0

    def add(self, shape: Shape, count: int) -> bool:
        """Adds tasks. Returns whether the workload has changed enough to estimate again."""
        if shape.gpu <= 0 or count <= 0:
            return False
        self.tasks[shape] += count
        self._total += count
        if len(self.tasks) > 2 * _SHAPES_KEPT:
            self.tasks = Counter(dict(self.tasks.most_common(_SHAPES_KEPT)))
        if self._total < self._reported * _STALE_AT:
            return False
        self._reported = self._total
        return True


class Cost(NamedTuple):
    """The cost of placing one more task, for each of several hosts."""

    # Lower is better.
    cost: Floats
    # The part of the cost that is capacity permanently lost, which can justify claiming a host.
    stranded: Floats


class _Starvation:
    """The share of a host's free GPUs that tasks could not use for lack of CPU, or of memory."""

    def __init__(self, per_gpu: Floats, share: Floats) -> None:
        self._points = np.unique(np.append(per_gpu, 0.0))
        order = np.argsort(per_gpu)
        per_gpu, share = per_gpu[order], share[order]
        # A task that needs r per GPU uses min(1, x / r) of the GPUs of a host that has x per GPU.
        hungrier = per_gpu.searchsorted(self._points, "right")
        weight = np.append(np.cumsum(share[::-1])[::-1], 0)
        slope = np.append(np.cumsum((share / np.maximum(per_gpu, 1e-9))[::-1])[::-1], 0)
        self._starved = weight[hungrier] - self._points * slope[hungrier]

    def __call__(self, per_gpu: Floats) -> Floats:
        starved: Floats = np.interp(per_gpu, self._points, self._starved)
        return starved


class Waste:
    """Tables of expected waste, for one workload on one mix of hosts."""

    def __init__(self, workload: Workload, kinds: Sequence[Kind], hosts: Ints) -> None:
        self._kinds, self._hosts = len(kinds), int(hosts.sum())
        shapes = list(workload.tasks)
        tasks = np.array(list(workload.tasks.values()), float)
        gpu = np.array([shape.gpu for shape in shapes], np.int64)
        by_task, by_gpu = tasks / max(tasks.sum(), 1), tasks * gpu / max(tasks @ gpu, 1)
        self._without_cpu = _Starvation(np.array([s.cpu for s in shapes]) / gpu, by_gpu)
        self._without_memory = _Starvation(np.array([s.memory for s in shapes]) / gpu, by_gpu)
        self._gap = _unfilled_gaps(gpu, by_task)
        # By the number of untouched GPUs on a host: the share of tasks that need more than that.
        most = max((kind.gpus for kind in kinds), default=0)
        self._too_few = (
            (gpu > WHOLE_GPU) & (gpu > WHOLE_GPU * np.arange(most + 1)[:, None])
        ) @ by_task
        self._model_demand = _model_demand(shapes, by_gpu, kinds, hosts)
        self._gap_growth: dict[int, Floats] = {}

    def covers(self, kinds: int, hosts: int) -> bool:
        return kinds == self._kinds and hosts <= self._hosts * _STALE_AT

    def judge(self, shape: Shape, kind: Ints, room: Ints, gpu_room: Ints) -> Cost:
        """Computes the cost for each host. The task must fit on all of them."""
        by_gpu = np.ascontiguousarray(gpu_room.T)
        free = by_gpu.sum(0, dtype=float)
        cpu, memory, whole = room[:, CPU], room[:, MEMORY], room[:, GPUS]
        left = free - shape.gpu
        stranded = self._starved(left, cpu - shape.cpu, memory - shape.memory)
        stranded -= self._starved(free, cpu, memory)
        cost = _FULLER_HOST * free
        if shape.gpu:
            if shape.gpu < WHOLE_GPU:
                growth = self._growth(shape.gpu)
                gap = growth.take(by_gpu).min(0)
                whole_left = whole - (gap == growth[WHOLE_GPU])
                stranded += gap
            else:
                number = gpus_needed(shape)
                whole_left = whole - number
                stranded -= number * self._gap[WHOLE_GPU]
            stranded += shape.gpu * self._model_demand.take(kind)
            cost += left * self._too_few.take(whole_left) - free * self._too_few.take(whole)
        return Cost(cost + stranded, stranded)

    def gpus_for(self, shape: Shape, gpu_room: list[int]) -> tuple[int, ...]:
        """Which GPUs the task gets, on a host that it fits."""
        if shape.gpu < WHOLE_GPU:
            return (int(self._growth(shape.gpu).take(gpu_room).argmin()),)
        untouched = [gpu for gpu, room in enumerate(gpu_room) if room == WHOLE_GPU]
        return tuple(untouched[: gpus_needed(shape)])

    def _starved(self, gpu: Floats, cpu: Ints, memory: Ints) -> Floats:
        divisor = np.maximum(gpu, 1)
        return gpu * (self._without_cpu(cpu / divisor) + self._without_memory(memory / divisor))

    def _growth(self, part: int) -> Floats:
        """For each amount of room on a GPU, the change in expected waste if it takes `part`."""
        if part not in self._gap_growth:
            growth = np.full(WHOLE_GPU + 1, np.inf)
            left = np.arange(WHOLE_GPU + 1 - part)
            growth[part:] = self._gap[left] - self._gap[part:] + _FULLER_GPU * left
            self._gap_growth[part] = growth
        return self._gap_growth[part]


def gpus_needed(shape: Shape) -> int:
    return -(-shape.gpu // WHOLE_GPU)


def _unfilled_gaps(gpu: Ints, share: Floats) -> Floats:
    """For each amount of free room on a GPU, what stays unused once random tasks have filled it."""
    chance = np.bincount(np.minimum(gpu, WHOLE_GPU), share, WHOLE_GPU + 1)
    fitting = np.cumsum(chance)
    gap = np.zeros(WHOLE_GPU + 1)
    for room in range(1, WHOLE_GPU + 1):
        after_one_more = chance[room:0:-1] @ gap[:room]
        gap[room] = (after_one_more + _NEVER_FILLED * room) / (fitting[room] + _NEVER_FILLED)
    return gap


def _model_demand(shapes: list[Shape], share: Floats, kinds: Sequence[Kind], hosts: Ints) -> Floats:
    """For each kind, the share of its GPU model (0 to 1) that tasks ask for by name."""
    supply: Counter[str] = Counter()
    for kind, count in zip(kinds, hosts.tolist(), strict=True):
        supply[kind.gpu_model] += kind.gpus * count
    total = supply.total()
    wanted = dict.fromkeys(supply, 0.0)
    for shape, demand in zip(shapes, share.tolist(), strict=True):
        models = [model for model in dict.fromkeys(shape.gpu_models) if supply[model]]
        for model in models:
            wanted[model] += demand * total / sum(supply[other] for other in models)
    return np.array([min(wanted[kind.gpu_model], 1.0) for kind in kinds])
