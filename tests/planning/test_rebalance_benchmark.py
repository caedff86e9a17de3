import json
import subprocess
import sys
from pathlib import Path


def test_every_violation_is_fixed_and_a_peer_that_cannot_run_is_reported(tmp_path):
    command = [sys.executable, "-m", "benchmarks.rebalance", "--tasks=3000", "--hosts=40", "--json"]
    command += ["--python", tmp_path / "absent"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert result["violations"] > result["ours"]["violations_left"] == 0
    greedy = result["peer_runs"]["greedy"]
    assert result["moves_lower_bound"] <= result["ours"]["moves"] <= greedy["moves"]
    assert "did not run" in result["peer"]
