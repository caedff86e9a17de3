"""Pack a GPU cluster's trace with the allocator, beside best fit.

The protocol is that of Weng et al., USENIX ATC 2023: shuffle the tasks, bring their GPU demand to
130% of capacity with random copies, place them one by one with no departures, and report the share
of GPU capacity allocated, as a mean over seeds.
"""

import argparse
import json
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from opentwine.formats.problems import Problems
from opentwine.formats.tabular import read_table
from opentwine.planning.allocator import Demand, Fleet, Host, Shape, allocate
from opentwine.schemas.errors import BadInput

DEMAND = 1.3
GPU = 1000
MIB = 1 << 20
# The most that each column may hold.
LIMITS = {"cpu_milli": 10**9, "memory_mib": 10**11, "gpu": 1024, "num_gpu": 1024, "gpu_milli": GPU}
# Which tasks a variant has more of, by their GPU demand, and how many more copies of each.
MORE_OF: dict[str, tuple[Callable[[int], bool], int]] = {
    "multi-gpu": (lambda gpu: gpu > GPU, 8),
    "sharing": (lambda gpu: 0 < gpu < GPU, 8),
    "cpu-only": (lambda gpu: gpu == 0, 1),
}


def read_rows(
    path: Path, numeric: Sequence[str], text: str, problems: Problems
) -> Iterator[tuple[int, list[int], str]]:
    """Each row's line, its whole numbers, and its optional text column."""
    try:
        table = read_table(path.read_bytes(), problems, required=numeric, known={text})
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if missing := [name for name in numeric if name not in table.columns]:
        problems.stop(table.header_line, f"the header lacks the column {' and '.join(missing)}")
    columns = {name: table.columns.index(name) for name in numeric}
    for line, cells in table.rows(min_cells=max(columns.values()) + 1):
        numbers = []
        for name, column in columns.items():
            try:
                number = table.number(cells[column], column)
                if number % 1 or not 0 <= number <= LIMITS[name]:
                    raise ValueError(f"must be a whole number from 0 to {LIMITS[name]:,}")
                numbers.append(int(number))
            except (ValueError, ArithmeticError) as error:
                problems.add(
                    line, f"{name}: {error if isinstance(error, ValueError) else 'too large'}"
                )
        if len(numbers) == len(numeric):
            yield line, numbers, cells[table.columns.index(text)] if text in table.columns else ""
    problems.check()


def read_hosts(path: Path) -> list[Host]:
    rows = read_rows(path, ("cpu_milli", "memory_mib", "gpu"), "model", Problems(str(path)))
    hosts = [
        Host(f"host-{line}", cpu, memory * MIB, gpu_model=model.upper(), gpus_used=(0,) * gpus)
        for line, (cpu, memory, gpus), model in rows
    ]
    if not any(host.gpus_used for host in hosts):
        raise BadInput(f"{path}: no host has a GPU")
    return hosts


def read_tasks(path: Path) -> list[Shape]:
    problems, tasks = Problems(str(path)), []
    numeric = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
    for line, (cpu, memory, gpus, part), spec in read_rows(path, numeric, "gpu_spec", problems):
        if gpus == 1 and not part:
            problems.add(line, "gpu_milli: must be at least 1 when num_gpu is 1")
        models = set(re.split(r"\s*\|\s*", spec.upper())) - {"", "NAN"}
        gpu = part if gpus == 1 else gpus * GPU
        tasks.append(Shape(cpu, memory * MIB, gpu=gpu, gpu_models=tuple(sorted(models))))
    if not any(task.gpu for task in tasks):
        raise BadInput(f"{path}: no task asks for a GPU")
    return tasks


def vary(tasks: list[Shape], hosts: Sequence[Host], variant: str) -> list[Shape]:
    """Derives another workload from the trace, to check that the policy is not overfitted."""
    rng = random.Random(0)
    if variant == "models":
        # A third of the GPU tasks ask for a model: that of a random host which fits them.
        @cache
        def models(task: Shape) -> list[str]:
            return [
                host.gpu_model
                for host in hosts
                if host.cpu >= task.cpu and host.memory >= task.memory
                if len(host.gpus_used) * GPU >= task.gpu
            ]

        return [
            replace(task, gpu_models=(rng.choice(models(task)),))
            if task.gpu and rng.random() < 1 / 3 and models(task)
            else task
            for task in tasks
        ]
    matches, copies = MORE_OF[variant]
    return tasks + [task for task in tasks if matches(task.gpu)] * copies


def arrivals(tasks: Sequence[Shape], capacity: int, seed: int) -> list[Shape]:
    """The shuffled tasks, extended or cut so that they ask for 130% of the capacity."""
    rng = random.Random(seed)
    shuffled = iter(rng.sample(tasks, len(tasks)))
    order: list[Shape] = []
    wanted = 0
    while True:
        task = next(shuffled, None) or rng.choice(tasks)
        wanted += task.gpu
        if wanted > DEMAND * capacity:
            return order
        order.append(task)


def pack(hosts: Sequence[Host], tasks: Sequence[Shape], seed: int, quota: int | None) -> int:
    """The GPU capacity that the allocator gives out, to a pool that starts with no host."""
    fleet, claimed, allocated = Fleet(seed), set[str](), 0
    fleet.update(hosts)
    # Nothing ever leaves, so a shape that did not fit once never will.
    refused = set()
    for task in tasks:
        fleet.observe(task, 1)
        if task in refused:
            continue
        demand = Demand(task, 1, claimable=None if quota is None else quota - len(claimed))
        if choices := allocate(fleet, demand).choices:
            fleet.take(demand, choices)
            claimed.add(choices[0].host)
            allocated += task.gpu
        else:
            refused.add(task)
    return allocated


def best_fit(hosts: Sequence[Host], tasks: Sequence[Shape]) -> int:
    """The peer: the host with the least CPU and GPU left, equally weighted, and its fullest GPU."""
    cpu, memory = np.array([(host.cpu, host.memory) for host in hosts]).T.copy()
    gpus = [[GPU] * len(host.gpus_used) for host in hosts]
    whole = np.array([len(host) for host in gpus])
    free, largest = whole * GPU, np.minimum(whole, 1) * GPU
    model = np.array([host.gpu_model for host in hosts])
    accepted = {models: np.isin(model, models) for models in {task.gpu_models for task in tasks}}
    capacity, most_cpu, most_gpu = int(free.sum()), max(cpu.max(), 1), free.max()
    for task in tasks:
        fits = (cpu >= task.cpu) & (memory >= task.memory)
        fits &= largest >= task.gpu if task.gpu < GPU else whole * GPU >= task.gpu
        if task.gpu and task.gpu_models:
            fits &= accepted[task.gpu_models]
        host = int(np.where(fits, cpu / most_cpu + free / most_gpu, np.inf).argmin())
        if not fits[host]:
            continue
        cpu[host] -= task.cpu
        memory[host] -= task.memory
        room, part = gpus[host], min(task.gpu, GPU)
        for _ in range(-(-task.gpu // GPU)):
            room[room.index(min(left for left in room if left >= part))] -= part
        free[host], largest[host], whole[host] = sum(room), max(room, default=0), room.count(GPU)
    return capacity - int(free.sum())


def one_seed(
    hosts: Sequence[Host], tasks: Sequence[Shape], quota: int | None, seed: int
) -> tuple[float, float]:
    capacity = GPU * sum(len(host.gpus_used) for host in hosts)
    order = arrivals(tasks, capacity, seed)
    hosts = random.Random(seed).sample(hosts, len(hosts))
    return 100 * pack(hosts, order, seed, quota) / capacity, 100 * best_fit(hosts, order) / capacity


def measure(
    hosts: list[Host], tasks: list[Shape], seeds: int, quota: int | None
) -> dict[str, float]:
    began = time.monotonic()
    with ProcessPoolExecutor(min(seeds, os.cpu_count() or 1)) as workers:
        runs = list(workers.map(partial(one_seed, hosts, tasks, quota), range(seeds)))
    ours, peer = zip(*runs, strict=True)
    return {
        "allocated_percent": round(statistics.mean(ours), 2),
        "worst_seed_percent": round(min(ours), 2),
        "best_seed_percent": round(max(ours), 2),
        "best_fit_percent": round(statistics.mean(peer), 2),
        "seeds": seeds,
        "hosts": len(hosts),
        "gpus": sum(len(host.gpus_used) for host in hosts),
        "tasks": len(tasks),
        "seconds": round(time.monotonic() - began, 1),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench packing", description=__doc__)
    parser.add_argument("hosts", type=Path, help="CSV: cpu_milli, memory_mib, gpu, model")
    parser.add_argument(
        "tasks", type=Path, help="CSV: cpu_milli, memory_mib, num_gpu, gpu_milli, gpu_spec"
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--quota", type=int, metavar="HOSTS", help="the most hosts that the pool may hold"
    )
    parser.add_argument("--vary", choices=[*MORE_OF, "models"], help="derive another workload")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if options.seeds < 1 or (options.quota is not None and options.quota < 1):
        parser.error("--seeds and --quota must be at least 1")
    hosts, tasks = read_hosts(options.hosts), read_tasks(options.tasks)
    if options.vary:
        tasks = vary(tasks, hosts, options.vary)
    result = measure(hosts, tasks, options.seeds, options.quota)
    lines = (f"{name:24}{value}" for name, value in result.items())
    print(json.dumps(result) if options.json else "\n".join(lines))
    return 0
