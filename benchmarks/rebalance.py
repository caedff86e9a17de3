"""Fix every hot host of a randomly filled fleet, beside Meta's `rebalancer` package."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opentwine.planning.allocator import Host, Shape
from opentwine.planning.rebalance import HostLoad, JobRules, Settings, TaskLoad, rebalance
from opentwine.planning.rebalance.fleet import Floats, Ints

from .rebalance_peer import CONFIGURATIONS

PEER = "rebalancer==1.0.4"
PEER_SCRIPT = Path(__file__).with_name("rebalance_peer.py")
RESOURCES = ("cpu", "network", "memory")
# The fleet's mean use of CPU, network and memory. Memory need only fit; it is not balanced.
MEAN_USE = (0.7, 0.7, 0.5)
TASKS_PER_JOB = 100

Result = dict[str, Any]


class PeerFailed(Exception):
    pass


@dataclass(frozen=True)
class Case:
    """A row for each resource, a column for each task or host."""

    at: Ints
    loads: Floats
    capacities: Floats
    limits: Floats

    def use(self, at: Ints) -> Floats:
        hosts = self.capacities.shape[1]
        return np.array([np.bincount(at, load, hosts) for load in self.loads]) / self.capacities

    def violations(self, at: Ints) -> int:
        return int((self.use(at) > self.limits[:, None] + 1e-7).sum())

    def fewest_moves(self) -> int:
        """A lower bound on moves: however CPU and network are weighted, a host must lose its
        excess.
        """
        weights = np.linspace((0, 1), (1, 0), 21)
        excess = ((self.use(self.at) - self.limits[:, None]) * self.capacities)[:2]
        total = 0
        for host in np.flatnonzero((excess > 0).any(axis=0)):
            heaviest_first = -np.sort(-weights @ self.loads[:2, self.at == host])
            short = heaviest_first.cumsum(axis=1) < (weights @ excess[:, host])[:, None] - 1e-6
            total += 1 + int(short.sum(axis=1).max())
        return total

    def judge(self, at: Ints, seconds: float, cpu_seconds: float) -> Result:
        return {
            "violations_left": self.violations(at),
            "moves": int((at != self.at).sum()),
            "seconds": round(seconds, 3),
            "cpu_seconds": round(cpu_seconds, 3),
        }


def make_case(tasks: int, hosts: int, seed: int) -> Case:
    """Loads vary 20-fold and host sizes by 20%, for each resource on its own."""
    random = np.random.default_rng(seed)
    loads = random.integers(100, 2001, (len(RESOURCES), tasks)).astype(float)
    sizes = random.uniform(1.0, 1.2, (len(RESOURCES), hosts))
    scale = loads.sum(axis=1) / MEAN_USE / sizes.sum(axis=1)
    capacities = np.ceil(sizes * scale[:, None])
    limits = np.minimum(0.9, 1.1 * loads.sum(axis=1) / capacities.sum(axis=1))
    limits[2] = 1.0
    at = random.permutation(np.append(np.arange(hosts), random.integers(0, hosts, tasks - hosts)))
    # No allocator over-commits memory, so the starting placement does not either.
    capacities[2] = np.maximum(capacities[2], np.bincount(at, loads[2], hosts))
    return Case(at, loads, capacities, limits)


def run_ours(case: Case) -> Result:
    reserved = np.bincount(case.at, case.loads[2]).tolist()
    hosts = [
        HostLoad(
            Host(f"h{row}", int(cpu), int(memory), memory_used=int(reserved[row]), user="default"),
            network=network,
        )
        for row, (cpu, network, memory) in enumerate(case.capacities.T.tolist())
    ]
    tasks = [
        TaskLoad(f"j{row // TASKS_PER_JOB}", row, f"h{at}", Shape(0, int(memory)), cpu, network)
        for row, (at, (cpu, network, memory)) in enumerate(
            zip(case.at.tolist(), case.loads.T.tolist(), strict=True)
        )
    ]
    jobs = [JobRules(name) for name in dict.fromkeys(task.job for task in tasks)]
    started, cpu_started = time.perf_counter(), time.process_time()
    plan = rebalance(hosts, jobs, tasks, settings=Settings(max_moves=len(tasks)))
    spent = time.perf_counter() - started, time.process_time() - cpu_started
    at = case.at.copy()
    for move in plan.moves:
        at[move.index] = int(move.destination[1:])
    return case.judge(at, *spent)


def run_greedy(case: Case) -> Result:
    """The baseline when the peer cannot run: a hot host's largest task to the coolest host."""
    started, cpu_started = time.perf_counter(), time.process_time()
    at, use, limits = case.at.copy(), case.use(case.at), case.limits[:, None]
    for resource, host in np.argwhere(use > limits):
        tasks = np.flatnonzero(at == host)
        for task in tasks[np.argsort(-case.loads[resource, tasks])]:
            if use[resource, host] <= case.limits[resource]:
                break
            shares = case.loads[:, task, None] / case.capacities
            fullness = ((use + shares) / limits).max(axis=0)
            if fullness[to := fullness.argmin()] <= 1:
                use[:, host] -= shares[:, host]
                use[:, to] += shares[:, to]
                at[task] = to
    return case.judge(at, time.perf_counter() - started, time.process_time() - cpu_started)


def _run(*command: str | Path, timeout: float = 600) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PeerFailed(str(error)) from None
    if done.returncode:
        said = done.stderr.strip()[-300:]
        raise PeerFailed(f"{Path(command[0]).name} ended with {done.returncode}: {said}")
    return done.stdout.strip()


def find_python() -> str:
    """An interpreter that the peer supports: this one, or one known to PATH, pyenv or uv."""
    names = [f"python3.{minor}" for minor in (12, 13, 14)]
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [sys.executable, *map(shutil.which, names)]
    found += [str(path) for name in names for path in sorted(pyenv.glob(f"versions/*/bin/{name}"))]
    if uv := shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent):
        with contextlib.suppress(PeerFailed):
            found.append(_run(uv, "python", "find", "--no-project", ">=3.12"))
    for python in filter(None, found):
        with contextlib.suppress(PeerFailed):
            _run(python, "-c", "import sys; sys.exit(sys.version_info < (3, 12))")
            return python
    raise PeerFailed("it needs Python 3.12 or later, and none was found: name one with --python")


def run_peer(
    case: Case, python: str | None, seconds: int, configurations: Sequence[str]
) -> dict[str, Result]:
    """The peer's result in each of its configurations, from an environment made for this run."""
    with tempfile.TemporaryDirectory(prefix="rebalance-") as name:
        folder = Path(name)
        _run(python or find_python(), "-m", "venv", folder / "env")
        inside = folder / "env/bin/python"
        _run(inside, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", PEER)
        document = {
            "hosts": case.capacities.shape[1],
            "at": case.at.tolist(),
            "loads": dict(zip(RESOURCES, case.loads.tolist(), strict=True)),
            "weights": case.loads[:2].sum(axis=0).tolist(),
            "capacities": dict(zip(RESOURCES, case.capacities.tolist(), strict=True)),
            "limits": dict(zip(RESOURCES, case.limits.tolist(), strict=True)),
        }
        question, answer = folder / "case.json", folder / "result.json"
        question.write_text(json.dumps(document))
        results = {}
        for configuration in configurations:
            command = (inside, "-I", PEER_SCRIPT, question, configuration, str(seconds), answer)
            _run(*command, timeout=seconds + 600)
            solved = json.loads(answer.read_text())
            at = np.array(solved["at"])
            results[configuration] = case.judge(at, solved["seconds"], solved["cpu_seconds"])
        return results


def compare(ours: Result, rivals: dict[str, Result]) -> Result:
    """Compares ours with the peer's best figures, among its runs with the fewest violations."""
    fewest = min(run["violations_left"] for run in rivals.values())
    finished = [run for run in rivals.values() if run["violations_left"] == fewest]

    def ratio(figure: str) -> float | None:
        least = min(run[figure] for run in finished)
        return round(ours[figure] / least, 3) if least else None

    return {f"{figure}_vs_peer": ratio(figure) for figure in ("seconds", "cpu_seconds", "moves")}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench rebalance", description=__doc__)
    parser.add_argument("--tasks", type=int, default=75_000)
    parser.add_argument("--hosts", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--python", help="Python 3.12 or later, for the peer")
    parser.add_argument("--peer-seconds", type=int, default=900, help="limit of each peer run")
    parser.add_argument("--exhaustive", action="store_true", help="add the peer's slowest search")
    parser.add_argument("--no-peer", action="store_true", help="compare with a greedy baseline")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if not 1 <= options.hosts <= options.tasks or options.seed < 0 or options.peer_seconds < 1:
        parser.error("it takes a host, a task for each host, a seed from 0 and a second or more")

    case = make_case(options.tasks, options.hosts, options.seed)
    result: Result = {"tasks": options.tasks, "hosts": options.hosts}
    result |= {"violations": case.violations(case.at), "moves_lower_bound": case.fewest_moves()}
    result["ours"] = run_ours(case)
    try:
        if options.no_peer:
            raise PeerFailed("--no-peer was given")
        chosen = [name for name in CONFIGURATIONS if options.exhaustive or name != "exhaustive"]
        runs = run_peer(case, options.python, options.peer_seconds, chosen)
        result["peer"] = PEER
    except PeerFailed as error:
        runs = {"greedy": run_greedy(case)}
        result["peer"] = f"a greedy baseline, as {PEER} did not run: {error}"
    result |= {"peer_runs": runs, **compare(result["ours"], runs)}
    print(json.dumps(result, indent=None if options.json else 2))
    return 1 if result["ours"]["violations_left"] else 0


if __name__ == "__main__":
    sys.exit(main())
