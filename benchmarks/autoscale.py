"""Replay a load series through the autoscaler, beside Kubernetes' documented HPA rule."""

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opentwine.formats.series import read_samples
from opentwine.planning.autoscale import HISTORY_SPAN, History, Policy, Reading, State, decide
from opentwine.planning.autoscale.model import Floats
from opentwine.schemas.errors import BadInput
from opentwine.schemas.job import MAX_COUNT

PEAK_TASKS = 200
UNSCORED = 14 * 86400
HPA_TOLERANCE = 0.1
HPA_WINDOW = 300
HPA_PERIOD = 15


def read_series(path: Path) -> tuple[Floats, Floats]:
    """Times and demand, in order. A row without a value is a gap."""
    try:
        samples = read_samples(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(samples) < 3 or not any(value for _, value in samples):
        raise BadInput(f"{path} needs at least three samples, and some demand above 0")
    times, values = np.array(samples).T
    return times.copy(), values.copy()


def replay(times: Floats, values: Floats, per_task: float) -> Floats:
    """The count for each step, decided from the samples before that step."""
    policy = Policy(min=1, max=MAX_COUNT, target=per_task)
    counts, state = [max(1, math.ceil(values[0] / per_task))], State()
    oldest = np.searchsorted(times, times - HISTORY_SPAN)
    for step in range(len(times) - 1):
        history = History(times[oldest[step] : step], values[oldest[step] : step])
        live = Reading(float(values[step]))
        decision = decide(policy, history, live, counts[-1], state, float(times[step]))
        counts.append(decision.count)
        state = decision.state
    return np.array(counts, dtype=float)


def replay_hpa(times: Floats, needed: Floats, targets: Floats) -> Floats:
    """The same for the HPA rule: one column for each target utilisation.

    It may double, or add four, every 15 seconds of the step, and shrinks to its highest
    recommendation of the last five minutes.
    """
    counts = np.empty((len(times), len(targets)))
    wishes = np.empty_like(counts)
    counts[0] = np.maximum(1, np.ceil(needed[0] / targets))
    window_starts = np.searchsorted(times, times - HPA_WINDOW, side="right")
    for step in range(len(times) - 1):
        current, exact = counts[step], needed[step] / targets
        close = np.abs(exact / current - 1) <= HPA_TOLERANCE
        wishes[step] = wish = np.where(close, current, np.maximum(1, np.ceil(exact)))
        limit = current
        for _ in range(max(1, int((times[step + 1] - times[step]) / HPA_PERIOD))):
            limit = np.maximum(2 * limit, limit + 4)
            if (limit >= wish).all():
                break
        floor = np.minimum(current, wishes[window_starts[step] : step + 1].max(axis=0))
        counts[step + 1] = np.maximum(floor, np.minimum(wish, limit))
    return counts


def early_scale_ins(times: Floats, counts: Floats, within: float = 1800) -> int:
    """How many scale-ins came `within` seconds of a scale-out, the boundary included."""
    changes, decided = np.diff(counts), times[:-1]
    last_out = np.maximum.accumulate(np.where(changes > 0, decided, -np.inf))
    return int(((changes < 0) & (decided - last_out <= within)).sum())


def measure(times: Floats, values: Floats) -> dict[str, float | None]:
    per_task = float(values.max()) / PEAK_TASKS
    needed = values / per_task
    # A series that is hardly longer than the warm-up is scored on its second half.
    span = times[-1] - times[0]
    unscored = UNSCORED if span >= UNSCORED + 86400 else span / 2
    scored = times >= times[0] + unscored

    started, cpu_started = time.perf_counter(), time.process_time()
    counts = replay(times, values, per_task)
    wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    unmet = float((counts < needed - 1e-9)[scored].mean())
    mean = float(counts[scored].mean())

    foresight = float(np.ceil(needed[scored]).mean())
    fixed = math.ceil(np.quantile(needed[scored], 1 - unmet, method="inverted_cdf") - 1e-9)

    targets = np.geomspace(0.002, 1, 1000)
    hpa = replay_hpa(times, needed, targets)[scored]
    hpa_unmet = (hpa < needed[scored, None] - 1e-9).mean(axis=0)
    hpa_means = hpa.mean(axis=0)
    matching = np.flatnonzero(hpa_unmet <= unmet)
    best = matching[hpa_means[matching].argmin()] if len(matching) else None
    return {
        "freed_percent": round(100 * (1 - mean / PEAK_TASKS), 2),
        "unmet_percent": round(100 * unmet, 3),
        "host_hours_vs_hpa": None if best is None else round(mean / hpa_means[best], 3),
        "hpa_target_percent": None if best is None else round(100 * targets[best], 1),
        "hpa_unmet_percent": None if best is None else round(100 * hpa_unmet[best], 3),
        "foresight_freed_percent": round(100 * (1 - foresight / PEAK_TASKS), 2),
        "best_fixed_count_freed_percent": round(100 * (1 - fixed / PEAK_TASKS), 2),
        "scale_ins_within_30m_of_scale_out": early_scale_ins(times, counts),
        "scored_steps": int(scored.sum()),
        "unscored_days": round(unscored / 86400, 2),
        "ms_per_decision": round(1000 * wall / len(times), 3),
        "cpu_ms_per_decision": round(1000 * cpu / len(times), 3),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench autoscale", description=__doc__)
    parser.add_argument("series", type=Path, help="a CSV file with columns timestamp and value")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    try:
        result = measure(*read_series(options.series))
    except BadInput as error:
        print(error, file=sys.stderr)
        return 2
    lines = (f"{name:36}{value}" for name, value in result.items())
    print(json.dumps(result) if options.json else "\n".join(lines))
    return 0


if __name__ == "__main__":
    sys.exit(main())
