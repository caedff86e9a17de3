"""The invariants under random changes and faults. See tests/support/simulation.py."""

import pytest

from opentwine.planning.gate import approval, negotiation
from support.simulation import run_seed

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first", range(0, 300, SEEDS_PER_TEST))
def test_invariants_hold_and_every_job_converges(first):
    runs = [run_seed(seed) for seed in range(first, first + SEEDS_PER_TEST)]
    assert sum(run.checked_stops for run in runs) > 0


def test_a_seed_gives_the_same_run_each_time():
    first, second = run_seed(7), run_seed(7)
    assert first.world.starts == second.world.starts
    assert first.world.now == second.world.now


def test_a_broken_budget_is_caught_and_its_seed_named(monkeypatch):
    monkeypatch.setattr(approval, "limit_for", lambda state, op: state.max_unavailable + 1)
    with pytest.raises(AssertionError, match=r"the budget of \d+ is broken") as caught:
        for seed in range(100):
            run_seed(seed)
    assert f"simulation.py {seed} {seed}" in caught.value.__notes__[0]


def test_a_gate_that_ignores_the_controller_is_caught(monkeypatch):
    monkeypatch.setattr(negotiation, "_acknowledged", lambda state, _: (approval.ready(state), 0))
    with pytest.raises(AssertionError, match="approved without its controller"):
        for seed in range(100):
            run_seed(seed)
