import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def bench(tmp_path, text):
    (tmp_path / "load.csv").write_text(text)
    command = [sys.executable, "-m", "benchmarks.autoscale", tmp_path / "load.csv", "--json"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def series(times, values):
    rows = (
        f"{1_700_000_000 + time},{value:.2f}" for time, value in zip(times, values, strict=True)
    )
    return "\n".join(["timestamp,value", *rows])


def test_a_daily_cycle_frees_hosts_and_takes_fewer_than_the_hpa_rule(tmp_path):
    times = np.arange(0, 24 * 86400, 3600)
    noise = np.random.default_rng(0).lognormal(0, 0.03, len(times))
    values = 100 * (1.2 + np.sin(2 * np.pi * times / 86400)) * noise
    result = json.loads(bench(tmp_path, series(times, values)).stdout)
    assert result["scored_steps"] == 10 * 24
    assert 35 < result["freed_percent"] < result["foresight_freed_percent"]
    assert result["unmet_percent"] <= 0.5
    assert result["host_hours_vs_hpa"] < 0.75


def test_a_step_is_sized_without_seeing_its_own_sample(tmp_path):
    text = series(range(0, 6000, 300), [10] * 19 + [100])
    assert json.loads(bench(tmp_path, text).stdout)["unmet_percent"] == 10


def test_noisy_load_never_scales_in_soon_after_scaling_out(tmp_path):
    random = np.random.default_rng(0)
    times = np.cumsum(random.choice([300, 600], 400, p=[0.95, 0.05]))
    result = json.loads(bench(tmp_path, series(times, random.exponential(60, 400))).stdout)
    assert result["scale_ins_within_30m_of_scale_out"] == 0


@pytest.mark.parametrize(
    ("rows", "why"),
    [
        ("2024-01-01,lots", "not a number"),
        ("01/02/2024,1", "write the time"),
        ("", "three samples"),
    ],
)
def test_a_bad_series_is_refused_with_its_cause(tmp_path, rows, why):
    done = bench(tmp_path, f"timestamp,value\n{rows}\n")
    assert done.returncode == 2
    assert why in done.stderr
