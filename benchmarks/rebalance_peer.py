"""Solves a case with Meta's `rebalancer`. It runs in that package's own environment.

Usage: python rebalance_peer.py CASE.json CONFIGURATION SECONDS RESULT.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

# Its other single-move types, and sorting by potential, were slower and moved no fewer tasks.
_BATCHES = {"moveTypeList": [{"singleRandomBatchesMoveTypeSpec": {}}]}
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "batches": _BATCHES,
    "batches-heaviest-first": {**_BATCHES, "objectOrderingDimension": "weight"},
    # Tries every single move at each step. It gives the fewest moves, and is by far the slowest.
    "exhaustive": {"moveTypeList": [{"singleMoveTypeSpec": {}}]},
}


def solve(case: dict[str, Any], configuration: str, seconds: int) -> dict[str, Any]:
    from rebalancer import ProblemSolver

    hosts = [f"h{number}" for number in range(case["hosts"])]
    tasks = [f"t{number}" for number in range(len(case["at"]))]
    assignment: dict[str, list[str]] = {host: [] for host in hosts}
    for task, host in zip(tasks, case["at"], strict=True):
        assignment[hosts[host]].append(task)
    loads = {name: dict(zip(tasks, load, strict=True)) for name, load in case["loads"].items()}
    weights = dict(zip(tasks, case["weights"], strict=True))

    started, cpu_started = time.perf_counter(), time.process_time()
    solver = ProblemSolver(service_name="benchmark", service_scope="benchmark")
    solver.set_object_name("task").set_container_name("host").set_assignment(assignment)
    if "objectOrderingDimension" in CONFIGURATIONS[configuration]:
        solver.add_object_dimension("weight", weights)
    for name, load in loads.items():
        solver.add_object_dimension(name, load)
        solver.add_container_dimension(
            name, dict(zip(hosts, case["capacities"][name], strict=True))
        )
        limit = {"globalLimit": case["limits"][name]}
        spec = {"name": name, "scope": "host", "dimension": name, "limit": limit}
        solver.add_constraint({"capacitySpec": spec})
    search = {**CONFIGURATIONS[configuration], "solveTime": seconds, "randomSeed": 0}
    solver.add_solver({"localSearchSolverSpec": search})
    placed = solver.solve()["assignment"]
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "at": [int(placed[task][1:]) for task in tasks],
    }


if __name__ == "__main__":
    case_file, chosen, limit_seconds, result_file = sys.argv[1:]
    solved = solve(json.loads(Path(case_file).read_text()), chosen, int(limit_seconds))
    Path(result_file).write_text(json.dumps(solved))
