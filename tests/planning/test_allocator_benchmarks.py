import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

HOSTS = "sn,cpu_milli,memory_mib,gpu,model\n"
TASKS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"


def bench(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def packing(folder, hosts, tasks):
    (folder / "hosts.csv").write_text(hosts)
    (folder / "tasks.csv").write_text(tasks)
    return bench(folder, "packing", "hosts.csv", "tasks.csv", "--seeds", "2", "--json")


def test_packing_counts_only_what_fits_in_a_file_that_a_spreadsheet_saved(tmp_path):
    hosts = "Our hosts\n\nSN;CPU milli;Memory (MiB);GPU;Model\n"
    hosts += "a;64000;9000;4;T4\n;;;;\nb;64000;9000;4;P100\n"
    result = json.loads(packing(tmp_path, hosts, TASKS + "t,1000,100,1,600,t4|A10\n").stdout)
    assert (result["allocated_percent"], result["best_fit_percent"]) == (30, 30)


def test_packing_beats_best_fit_on_a_mixed_workload(tmp_path):
    rng = random.Random(0)
    hosts = "".join(
        f"h{n},{rng.choice([48, 96])}000,400000,{rng.choice([2, 8])},A\n" for n in range(60)
    )
    gpus = ["0,0", "1,250", "1,400", "1,700", "1,1000", "1,1000", "2,1000"]
    tasks = "".join(
        f"t{n},{rng.choice([2, 6, 16])}000,9000,{rng.choice(gpus)},\n" for n in range(200)
    )
    result = json.loads(packing(tmp_path, HOSTS + hosts, TASKS + tasks).stdout)
    assert result["best_fit_percent"] + 1 < result["allocated_percent"] <= 100


@pytest.mark.parametrize(
    ("hosts", "tasks", "message"),
    [
        ("a,many,1,1,T4", "t,1,1,1,1000,", "hosts.csv:2: cpu_milli: 'many' is not a number"),
        ("a,1,1,0,", "t,1,1,1,1000,", "hosts.csv: no host has a GPU"),
        ("a,1,1,1,T4", "t,1,1,1,0.5,", "tasks.csv:2: gpu_milli: must be a whole number"),
        ("a,1,1,1,T4", "t,1,1,0,0,", "tasks.csv: no task asks for a GPU"),
    ],
)
def test_packing_names_what_is_wrong_with_a_file(tmp_path, hosts, tasks, message):
    run = packing(tmp_path, HOSTS + hosts, TASKS + tasks)
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr.startswith(message)


def test_the_scaling_benchmark_runs_at_a_small_size(tmp_path):
    sizes = ["--small", "500", "--large", "5000", "--jobs", "3"]
    run = bench(tmp_path, "allocator", *sizes, "--scenario", "many_pools", "--json")
    result = json.loads(run.stdout)["many_pools"]
    assert result["ratio"] == pytest.approx(result["large_ms"] / result["small_ms"], rel=0.05)


def test_an_unknown_benchmark_gets_the_list_of_known_ones(tmp_path):
    run = bench(tmp_path, "pakcing")
    assert run.returncode == 2
    assert "there is no benchmark 'pakcing'" in run.stderr and "  packing  " in run.stderr
