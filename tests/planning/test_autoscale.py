import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest

from opentwine.planning.autoscale import (
    History,
    Policy,
    Reading,
    State,
    decide,
    forecast_curve,
    forecast_peak,
    peak_count,
)
from opentwine.schemas.errors import BadInput
from opentwine.schemas.job import Autoscale

HOUR, DAY = 3600, 86400
POLICY = Policy(min=1, max=100, target=100)
NONE = History()


def run(demands, count, policy=POLICY, every=60):
    """The count after each reading. The state goes through JSON, as it does through a restart."""
    state, counts = State(), []
    for step, demand in enumerate(demands):
        live = None if demand is None else Reading(demand)
        decision = decide(policy, NONE, live, count, state, step * every)
        count, state = decision.count, State(**json.loads(json.dumps(asdict(decision.state))))
        counts.append(count)
    return counts


def office_hours(days, step=1800):
    """1,000 on weekdays from 9 to 17, else 200. Day 0 is a Monday."""
    times = np.arange(0.0, days * DAY, step)
    working = (times % DAY >= 9 * HOUR) & (times % DAY < 17 * HOUR) & (times // DAY % 7 < 5)
    return History(times, np.where(working, 1000.0, 200.0))


@pytest.mark.parametrize(
    ("demand", "count"), [(500, 5), (501, 6), (0, 1), (1e-9, 1), (20_000, 100), (1e308, 100)]
)
def test_without_history_the_count_follows_live_demand_within_its_bounds(demand, count):
    assert run([demand], 1) == [count]


def test_a_first_days_ramp_gets_headroom_but_a_single_jump_does_not():
    def count(values):
        history = History([3600.0 * hour for hour in range(len(values) - 1)], values[:-1])
        now = 3600.0 * (len(values) - 1)
        return decide(Policy(1, 1000, 10), history, Reading(values[-1]), 1, State(), now).count

    assert count([100, 110, 120, 130, 140, 150, 160, 170]) >= 18
    assert count([100, 100, 100, 100, 100, 100, 100, 170]) == 17


def test_constant_demand_gets_no_headroom():
    history = History(np.arange(0.0, 9 * DAY, 300), np.full(9 * 288, 500.0))
    decision = decide(POLICY, history, Reading(500), 1, State(), 9 * DAY)
    assert decision.reason == "Growing to 5: demand of 500 at 100 a task needs 5."


@pytest.mark.parametrize(
    ("live", "why"),
    [
        (None, "has no value"),
        (Reading(math.nan), "nan, is not a usable number"),
        (Reading(math.inf), "inf, is not a usable number"),
        (Reading(-1), "-1, is not a usable number"),
        (Reading(5000, age=301), "stale, last measured 301 seconds ago"),
    ],
)
def test_an_empty_stale_or_nan_metric_holds_the_count_and_says_why(live, why):
    decision = decide(replace(POLICY, scale_in_after=0), office_hours(8), live, 7, State(), 8 * DAY)
    assert decision.count == 7
    assert why in decision.reason


def test_new_bounds_apply_even_without_a_metric():
    decision = decide(replace(POLICY, max=4), NONE, None, 7, State(scaled_out_at=0), 1)
    assert decision.count == 4
    assert "between 1 and 4" in decision.reason


@pytest.mark.parametrize("demand", [0, 9000])
def test_warming_tasks_cause_no_scaling(demand):
    policy = replace(POLICY, scale_in_after=0)
    decision = decide(policy, NONE, Reading(demand), 7, State(), 0, skewed_by="warming tasks")
    assert decision.reason == "Holding at 7: the metric is skewed by warming tasks."


def test_the_cool_down_holds_across_scheduler_restarts():
    assert run([900] + [100] * 31, 1) == [9] * 31 + [1]


def test_shrinking_goes_only_as_far_as_the_largest_recent_need():
    counts = run([900] + [100] * 9 + [500] + [100] * 30, 9)
    assert counts == [9] * 30 + [5] * 10 + [1]


def test_time_without_a_metric_does_not_count_as_low_demand():
    assert run([900] + [None] * 60 + [100] * 30, 9) == [9] * 90 + [1]


def test_time_without_a_scheduler_does_not_count_as_low_demand():
    state = decide(POLICY, NONE, Reading(900), 9, State(), 0).state
    decision = decide(POLICY, NONE, Reading(0), 9, state, 5 * HOUR)
    assert decision.count == 9
    assert "shrinking waits another 30m" in decision.reason


def test_a_wait_shorter_than_the_schedule_still_ends():
    assert run([900, 100], 1, replace(POLICY, scale_in_after=5), every=15) == [9, 1]


def test_a_job_can_scale_to_zero_and_back():
    assert run([0, 1], 3, replace(POLICY, min=0, scale_in_after=0)) == [0, 1]


@pytest.mark.parametrize(("domains", "count"), [(1, 10), (2, 20), (3, 15), (4, 14), (12, 11)])
def test_the_buffer_leaves_enough_after_losing_a_power_domain(domains, count):
    policy = replace(POLICY, survive_power_domain=True)
    assert decide(policy, NONE, Reading(1000), 1, State(), 0, power_domains=domains).count == count


@pytest.mark.parametrize(("day", "expected"), [(21, {10, 11}), (26, {2, 3})])
def test_it_grows_before_a_weekday_morning_but_not_before_a_saturday(day, expected):
    now, history = day * DAY + 8.5 * HOUR, office_hours(28)
    assert decide(POLICY, history, Reading(200), 2, State(), now).count in expected
    assert (
        decide(replace(POLICY, forecast=False), history, Reading(200), 2, State(), now).count == 2
    )


def test_live_demand_above_the_forecast_wins():
    assert decide(POLICY, office_hours(14), Reading(5000), 2, State(), 14 * DAY).count >= 50


def test_order_and_bad_samples_in_the_history_change_nothing():
    clean, now = office_hours(9), 9 * DAY
    times = np.append(clean.times, [5.0, 6.0, 7.0, now + DAY, math.nan])
    values = np.append(clean.values, [math.nan, math.inf, -4, 1e9, 1e9])
    order = np.random.default_rng(0).permutation(len(times))
    messy = History(times[order].tolist(), values[order].tolist())
    first, second = (decide(POLICY, h, Reading(200), 1, State(), now) for h in (clean, messy))
    assert first.forecast.upper == pytest.approx(second.forecast.upper)


def test_the_peak_ahead_is_seen_in_time_to_recall_loans():
    history, now = office_hours(28), 21 * DAY + 6 * HOUR
    assert forecast_peak(history, now, HOUR) == pytest.approx(200, rel=0.1)
    assert peak_count(POLICY, history, now, 4 * HOUR) in (10, 11)
    assert peak_count(replace(POLICY, forecast=False), history, now, 4 * HOUR) is None
    assert forecast_peak(office_hours(0.5), DAY / 2, HOUR) is None


def test_the_curve_follows_the_week():
    truth = office_hours(28)
    curve = forecast_curve(truth, 21 * DAY, 6 * DAY)
    assert (curve.times[0], curve.times[-1]) == (21 * DAY, 27 * DAY)
    assert curve.expected == pytest.approx(truth.values[21 * 48 : 27 * 48 + 1], rel=0.01)


@pytest.mark.parametrize(
    ("step", "growth", "noise", "gaps"),
    [(1800, 0, 0.02, 0), (3600, 1, 0.05, 0), (300, -0.5, 0.05, 0.1), (420, 0, 0.2, 0)],
)
def test_headroom_fits_itself_to_the_jobs_noise(step, growth, noise, gaps):
    random = np.random.default_rng(step)
    times = np.arange(0.0, 21 * DAY, step)
    times = times[random.random(len(times)) >= gaps]
    values = (1.5 + np.sin(2 * np.pi * times / DAY)) * (1 + growth * times / times[-1])
    values *= 1000 * random.lognormal(0, noise, len(times))
    steps = np.arange(len(times) - 151, len(times) - 1)
    history = History(times, values)
    upper = np.array(
        [
            decide(POLICY, history, Reading(values[i]), 1, State(), times[i]).forecast.upper
            for i in steps
        ]
    )
    assert (upper < values[steps + 1]).sum() <= 3
    assert upper.mean() / values[steps + 1].mean() < 1.05 + 5 * noise


@pytest.mark.parametrize("seed", range(30))
def test_any_history_gives_a_count_within_bounds(seed):
    random = np.random.default_rng(seed)
    size = random.choice([1, 2, 50, 400])
    times = np.cumsum(
        random.choice([0, 15, 300, 3600, 3 * DAY], size, p=random.dirichlet([0.3] * 5))
    )
    values = random.choice([0, 1e-6, 7, 1e12, math.nan], size, p=random.dirichlet([0.3] * 5))
    history, now = History(times, values), times[-1] + random.choice([0, 60, 9 * DAY])
    with np.errstate(all="raise", under="ignore"):
        assert 3 <= decide(POLICY, history, Reading(300), 1, State(), now).count <= 100
        assert np.isfinite(forecast_curve(history, now, DAY).upper).all()


def test_a_cpu_target_is_a_share_of_the_request():
    spec = Autoscale(min=1, max=9, target="60%", buffer="power_domain")
    assert Policy.from_spec(spec, 500) == Policy(1, 9, 300, survive_power_domain=True)
    pushed = Autoscale(min=1, max=9, metric={"pushed": "queue"}, target="100")
    assert Policy.from_spec(pushed, 500).target == 100


@pytest.mark.parametrize("fields", [{"target": 0}, {"target": math.nan}, {"min": 200}])
def test_an_impossible_policy_is_refused(fields):
    with pytest.raises(BadInput, match="autoscale"):
        replace(POLICY, **fields)
