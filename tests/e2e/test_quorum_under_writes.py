"""A small run of `scripts/bench leader_changes`, whose defaults are five members of both kinds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_etcd_keeps_every_write_through_a_rollout_a_maintenance_and_a_lost_host():
    command = [sys.executable, "-m", "benchmarks.leader_changes", "--json"]
    command += ["--service=etcd", "--members=3", "--rollouts=1", "--index-order=0"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    phases = {name: runs[0] for name, runs in json.loads(done.stdout)["etcd"].items()}
    assert list(phases) == ["rollout", "maintenance", "host_lost"]
    assert phases["rollout"]["leader_changes"] == phases["maintenance"]["leader_changes"] == 1
    assert [run["fewest_members_up"] for run in phases.values()] == [2, 2, 2]
    assert [run["writes_lost"] for run in phases.values()] == [0, 0, 0]
    writes = [0, *(run["writes_so_far"] for run in phases.values())]
    assert writes == sorted(set(writes))
