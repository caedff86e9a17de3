"""Every round of a `World` is compared with a partial round. Here jobs are large enough to tell."""

from collections import Counter

import pytest

from opentwine.planning.gate import partial, spans
from opentwine.planning.gate.state import JobState
from simulation.run import FIRST_WITH_RELOADS, Simulation

SEEDS = 8


def run_large_jobs(seed):
    simulation = Simulation(seed)
    users = simulation.users
    users.names, users.size = ["web", "lock"], 6
    # A job that lists its own tasks has only whole rounds.
    users.listed = ["lock"]
    users.fields = {"web": {}, "lock": {"placement": {"max_per_host": 5}} if seed % 2 else {}}
    simulation.disturb(steps=150, chance=0.15)
    return sum((job.partial_rounds.seen for job in simulation.region.jobs.values()), Counter())


def test_a_partial_round_has_the_effects_of_a_whole_one():
    seen = sum(map(run_large_jobs, range(SEEDS)), Counter())
    assert seen["partial round that approved"] > SEEDS
    assert seen["partial round"] > seen["partial round discarded"] > 0


def test_so_does_one_of_a_job_that_reloads():
    seeds = range(FIRST_WITH_RELOADS, FIRST_WITH_RELOADS + SEEDS // 2)
    assert sum(map(run_large_jobs, seeds), Counter())["partial round"] > SEEDS


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (JobState, "number_of", lambda state, slots: len(list(slots))),
        (partial, "_likeness", lambda state, task: ""),
    ],
)
def test_partial_rounds_that_are_broken_on_purpose_are_caught(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match="a partial round differs"):
        for seed in range(SEEDS):
            run_large_jobs(seed)


def test_spans_hold_the_same_indexes_as_a_set():
    indexes = {0, 1, 2, 5, 7, 8, 9, 10}
    found = spans.of(indexes - {8, 9}, [(8, 10)])
    assert (found, spans.size(found)) == ([(0, 3), (5, 6), (7, 11)], len(indexes))
    assert set(spans.members(spans.without(found, [10, 0, 5, 6, 8, 8]))) == {1, 2, 7, 9}
    assert spans.split(found, 4) == ([0, 1, 2, 5], [(7, 11)])
