"""The invariants under random changes and faults, and proof that their checks can fail."""

from collections import Counter
from typing import get_args

import pytest

from opentwine.planning import drains, failover, profiles
from opentwine.planning.gate import approval, fit, negotiation
from opentwine.planning.gate.state import JobState
from opentwine.planning.maintenance import wave
from opentwine.schemas.taskcontrol import Cause
from simulation.run import FIRST_WITH_RELOADS, run_seed

SEEDS_PER_TEST = 100
CAUSES = get_args(Cause)
MUST_HAPPEN = {
    *(f"stop approved for {cause}" for cause in CAUSES),
    *("healthy task stopped", "stop forced for maintenance", "stop forced for recall"),
    *("host lost", "step under the brake", "host maintained"),
    *("host switched", "host cleared", "host drained for a profile", "switch failed"),
    *("host offered", "host lent", "recall completed", "recall for a waiting task"),
    *("healthy system task stopped", "surge under a budget of 0"),
    *("address changed", "step with a host that is too small"),
}


@pytest.mark.parametrize("first", [0, pytest.param(SEEDS_PER_TEST, marks=pytest.mark.slow)])
def test_invariants_hold_and_all_work_converges(first):
    seen = sum((run_seed(seed).seen for seed in range(first, first + SEEDS_PER_TEST)), Counter())
    assert MUST_HAPPEN - seen.keys() == set()


def run_with_reloads():
    seeds = range(FIRST_WITH_RELOADS, FIRST_WITH_RELOADS + SEEDS_PER_TEST // 5)
    return sum((run_seed(seed).seen for seed in seeds), Counter())


def test_invariants_hold_for_jobs_that_reload():
    must_happen = {"reload for rollout", "reload for restart", "stop behind a client"}
    assert must_happen - run_with_reloads().keys() == set()


@pytest.mark.parametrize("seed", [203535, 209595, 700587])
def test_seeds_in_which_a_reload_follows_one_that_failed(seed):
    assert run_seed(seed).seen["reload for rollout"]


def test_a_seed_in_which_every_stop_waits_in_vain_for_its_clients():
    events = run_seed(700680).jobs["web"].events
    assert sum(event.kind == "task.clients_late" for event in events) >= 5


def test_a_seed_in_which_a_stop_is_approved_again_while_it_waits_for_clients():
    assert any(
        event.kind == "task.clients_late" for event in run_seed(900637).jobs["monitor"].events
    )


def test_a_seed_in_which_a_restart_has_no_room_for_its_surge_task_until_a_rollout():
    assert run_seed(910691).jobs["edge"].state.rollout.state == "succeeded"


def test_a_stop_that_does_not_wait_for_clients_is_caught(monkeypatch):
    monkeypatch.setattr(approval, "wait_for_clients", lambda *_: None)
    with pytest.raises(AssertionError, match="still lists"):
        run_with_reloads()


def test_a_seed_gives_the_same_run_each_time():
    first, second = run_seed(7), run_seed(7)
    assert (first.starts, first.now, first.seen) == (second.starts, second.now, second.seen)


def without_a_brake(silent, judge=failover.judge, **limits):
    return judge(silent, **limits | {"brake_share": 1})


def free_for_system_jobs(state, op, costs=approval.costs_budget):
    return state.spec.type != "system" and costs(state, op)


def at_least_one(state, share=JobState.max_unavailable.fget):
    return max(1, share(state))


@pytest.mark.parametrize(
    ("module", "name", "broken", "finding"),
    [
        (
            approval,
            "costs_budget",
            lambda state, op: False,
            "budget of . is broken",
        ),
        (approval, "costs_budget", free_for_system_jobs, "budget of . is broken"),
        (JobState, "max_unavailable", property(at_least_one), "budget of 0 is broken"),
        (
            negotiation,
            "_acknowledged",
            lambda s, _: (approval.ready(s), 0),
            "without its controller",
        ),
        (approval, "enforce_deadlines", lambda state: None, "outstayed the recall"),
        (
            drains,
            "obstacles",
            lambda *_, **__: [],
            "was handed over with|was wiped with|was switched under",
        ),
        (wave, "pinned_domain", lambda turns, hosts: None, "two fault domains"),
        (profiles, "is_empty", lambda each, jobs: True, "was switched under"),
        (failover, "judge", without_a_brake, "through the brake"),
        (fit, "why_unfit", lambda state, task: "", "nothing leaves"),
    ],
)
def test_a_planner_that_is_broken_on_purpose_is_caught(monkeypatch, module, name, broken, finding):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(AssertionError, match=finding) as caught:
        # Few seeds leave a host too small for its tasks until the end. This is one of them.
        for seed in (89, *range(100)):
            run_seed(seed)
    assert f"scripts/simulate {seed}" in caught.value.__notes__[0]
