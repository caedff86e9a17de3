"""Turns demand into a count. Grows at once; shrinks only to the highest recent need."""

import math

import numpy as np

from ...schemas.units import format_duration
from .forecast import forecast_next, forecast_peak
from .grid import usual_step
from .model import Decision, Forecast, History, Policy, Reading, State

# Rounding noise in a forecast must not cost a task.
_SLACK = 1e-6


def decide(
    policy: Policy,
    history: History,
    live: Reading | None,
    count: int,
    state: State,
    now: float,
    *,
    skewed_by: str = "",
    missing: str = "",
    power_domains: int = 1,
) -> Decision:
    """The count that the job should have now, and the state to pass to the next call.

    `live` is None when the metric gave nothing, and `missing` may say why. `count` is the job's
    desired size, not the number of tasks running. `skewed_by` names what makes the metric
    unreliable, such as "a rollout" or "warming tasks". `power_domains` is the number that the
    job's tasks are spread over.
    """
    bounded = min(max(count, policy.min), policy.max)
    forecast = None
    unusable = _why_unusable(policy, live, skewed_by, missing)
    if live is None or unusable:
        need, why = bounded, unusable
    else:
        if policy.forecast:
            forecast = forecast_next(history, now - max(live.age, 0.0), live.value)
        need, why = _need(policy, live.value, forecast, power_domains)

    needs = list(state.needs)
    if _missed_decisions(policy, history, state, now):
        needs = [(now, bounded)]
    needs = [(at, n) for at, n in needs if n > need and now - at < policy.scale_in_after]
    needs.append((now, need))
    chosen = max(need, min(bounded, int(needs[0][1])))
    free_at = needs[0][0] + policy.scale_in_after
    if state.scaled_out_at is not None and need < bounded:
        cool_at = state.scaled_out_at + policy.scale_in_after
        if now <= cool_at:
            free_at = max(free_at, cool_at) if chosen == bounded else cool_at
            chosen = bounded

    if unusable and chosen != count:
        why += f", but the count must lie between {policy.min} and {policy.max}"
    elif chosen > need:
        wait = format_duration(max(1, math.ceil(free_at - now)))
        why += f"; shrinking{' further' if chosen < count else ''} waits another {wait}"
    verb = "Growing to" if chosen > count else "Shrinking to" if chosen < count else "Holding at"
    after = State(now, now if chosen > count else state.scaled_out_at, tuple(needs))
    return Decision(chosen, f"{verb} {chosen}: {why}.", forecast, after, trusted=not unusable)


def peak_count(
    policy: Policy, history: History, now: float, span: float, *, power_domains: int = 1
) -> int | None:
    """The most tasks that the forecast calls for in the next `span` seconds, or None."""
    peak = forecast_peak(history, now, span) if policy.forecast else None
    return None if peak is None else count_for(policy, peak, power_domains=power_domains)


def count_for(policy: Policy, demand: float, *, power_domains: int = 1) -> int:
    return _need(policy, demand, None, power_domains)[0]


def _why_unusable(policy: Policy, live: Reading | None, skewed_by: str, missing: str) -> str:
    if skewed_by:
        return f"the metric is skewed by {skewed_by}"
    if live is None:
        return "the metric has no value" + (f"; {missing}" if missing else "")
    if not 0 <= live.value < math.inf:
        return f"the metric's value, {live.value:g}, is not a usable number"
    if not live.age <= policy.stale_after:
        return f"the metric is stale, last measured {live.age:.0f} seconds ago"
    return ""


def _need(
    policy: Policy, live: float, forecast: Forecast | None, power_domains: int
) -> tuple[int, str]:
    demand, why = live, f"demand of {_figure(live)}"
    if forecast and forecast.upper > live * (1 + _SLACK):
        demand = forecast.upper
        why = (
            f"a forecast of {_figure(forecast.expected)} ({_figure(demand)} with headroom, "
            f"{_figure(live)} now)"
        )
    need = math.ceil(min(demand / policy.target, 1e15) - _SLACK)
    need = max(need, int(live > 0))
    why += f" at {_figure(policy.target)} a task needs {need}"
    if policy.survive_power_domain and power_domains > 1:
        spare = math.ceil(need / (power_domains - 1))
        need += spare
        why += f", plus {spare} for losing one of {power_domains} power domains"
    elif policy.survive_power_domain:
        why += ", and no buffer helps within a single power domain"
    if need > policy.max:
        return policy.max, f"{why}, but the maximum is {policy.max}"
    if need < policy.min:
        return policy.min, f"{why}, but the minimum is {policy.min}"
    return need, why


def _missed_decisions(policy: Policy, history: History, state: State, now: float) -> bool:
    """True after a long gap between decisions. Demand then is unknown, so the wait restarts."""
    if state.decided_at is None:
        return True
    away = now - state.decided_at
    return away > policy.scale_in_after and away > 2 * usual_step(np.asarray(history.times, float))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e15 else f"{value:.3g}"
