"""Forecasts from a job's own history. Nothing is kept between calls: each fits a new model."""

import math

import numpy as np

from .grid import (
    DAY,
    WEEK,
    WEEKS_KEPT,
    Grid,
    make_grid,
    or_else,
    seasonal_mean,
    shifted,
    trailing_mean,
)
from .model import Curve, Floats, Forecast, History

# The share of past steps that the headroom would have covered.
COVERAGE = 0.9975
# The forecast for hours ahead is used to recall loans early. An error only delays a recall, so it
# needs less coverage.
CURVE_COVERAGE = 0.95
# The steps of history needed to fit a model, and to make even a rough guess.
FEWEST_STEPS, FEWEST_FOR_A_GUESS = 24, 6
# If changes were normally distributed, this many times their median would cover 97.5%.
_TYPICAL_CHANGES = 3.0
# Covering more than this by extrapolation costs many tasks for few steps.
_FURTHEST_GUESS = 0.99
# Headroom never reaches further than this above the largest demand on record.
MOST_OVER_PEAK = 1.25


def forecast_next(history: History, measured_at: float, live: float) -> Forecast | None:
    """Demand one step after the live reading, or None while the history is too short."""
    grid = make_grid(history, measured_at, (measured_at, live))
    if grid is None:
        return None
    # Append the slot to forecast as a gap, so that the same code handles it and the past.
    logs = np.append(grid.logs, np.nan)
    change = logs - shifted(logs, 1)
    start = grid.warm_up()
    if np.isfinite(change[start:]).sum() < FEWEST_STEPS:
        start = 0
    known = np.isfinite(change[start:])
    if known.sum() < FEWEST_STEPS:
        return _first_guess(grid, change[:-1])
    predicted = _fit(_features(grid, logs, change)[:, start:], change[start:])
    errors = change[start:] - predicted
    centres = shifted(logs, 1)[start:] + predicted
    size = _error_size(grid, errors, centres)
    margin = max(0.0, _covering((errors / size)[known], COVERAGE)) * size[-1]
    return _forecast(grid, centres[-1], margin)


def _first_guess(grid: Grid, change: Floats) -> Forecast | None:
    """The current demand, with headroom for a steady rise and for the usual change.

    A load that only jumps now and then gets no headroom.
    """
    sizes = np.abs(change[np.isfinite(change)])
    if len(sizes) < FEWEST_FOR_A_GUESS:
        return None
    rise = max(0.0, float(or_else(change[-2:], 0.0).min()))
    margin = _TYPICAL_CHANGES * float(np.median(sizes))
    return _forecast(grid, grid.logs[-1] + rise, margin)


def _forecast(grid: Grid, centre: float, margin: float) -> Forecast:
    expected, upper = np.minimum(
        grid.demand(np.array([centre, centre + margin])), MOST_OVER_PEAK * grid.peak
    )
    return Forecast(grid.end + grid.step, float(expected), float(upper))


def _features(grid: Grid, logs: Floats, change: Floats) -> Floats:
    """One row for each predictor of a slot's change. Each uses only earlier slots."""
    day, week = grid.slots(DAY), grid.slots(WEEK)
    last = shifted(logs, 1)
    daily = or_else(seasonal_mean(change, day, 7), 0.0)
    weekly = or_else(seasonal_mean(change, week, WEEKS_KEPT, trim=True), daily)
    usual = or_else(seasonal_mean(logs, week, WEEKS_KEPT), seasonal_mean(logs, day, 7))
    unusual = logs - usual
    surprise = change - weekly
    return np.array(
        [
            weekly,
            daily,
            shifted(change, day),
            shifted(surprise, 1),
            shifted(surprise, 2),
            # Where the series is noisy, it falls back to its recent or its usual level.
            trailing_mean(logs, 4) - last,
            trailing_mean(logs, 16) - last,
            usual + trailing_mean(unusual, 4) - last,
            usual + trailing_mean(unusual, day) - last,
        ]
    )


def _fit(features: Floats, truth: Floats) -> Floats:
    """Predicts with the weights that best fit this job's past (ridge regression)."""
    features = or_else(features, 0.0)
    past = features * ~np.isnan(truth)
    # Use einsum, because a matrix product's threads cost more than they save at this size.
    products = np.einsum("it,jt->ij", past, past)
    # The penalty equals one sample per feature. It steadies short histories and fades as they grow.
    products += np.diag(products.diagonal() / len(truth) + 1e-9)
    weights = np.linalg.solve(products, np.einsum("it,t->i", past, or_else(truth, 0.0)))
    predicted: Floats = np.einsum("i,it->t", weights, features)
    return predicted


def _error_size(grid: Grid, errors: Floats, centres: Floats) -> Floats:
    """The error to expect in each slot, from recent errors, the time of day and the level."""
    sizes = np.abs(errors)
    overall = float(np.nanmean(sizes)) + 1e-12
    excess = sizes - overall
    features = np.array(
        [
            trailing_mean(excess, 6),
            trailing_mean(excess, grid.slots(DAY)),
            seasonal_mean(excess, grid.slots(DAY), 14),
            centres - np.nanmean(centres),
        ]
    )
    return np.maximum(overall + _fit(features, excess), overall / 2)


def _covering(errors: Floats, share: float) -> float:
    """The error that `share` of the errors stay under. The worst is ignored as an outlier.

    If there are too few errors to measure that share, an exponential tail is extrapolated.
    """
    rank = max(0, min(len(errors) - 2, math.ceil(share * len(errors)) - 1))
    seen = float(np.partition(errors, rank)[rank])
    shortfall = 2 / (len(errors) * (1 - min(share, _FURTHEST_GUESS)))
    if shortfall <= 1:
        return seen
    # In such a tail, each halving of the share above an error adds the same step to it.
    halving = float(np.diff(np.quantile(errors, [0.6, 0.9]))[0]) / 2
    return seen + halving * math.log2(shortfall)


def forecast_curve(history: History, now: float, span: float) -> Curve:
    """Demand from `now` for `span` seconds, a week at most, at the history's step.

    It is the usual demand of each time of the week (of the day, in the first week), scaled by how
    the last day compared with its own usual.
    """
    grid = make_grid(history, now)
    if grid is None or len(grid.logs) < grid.slots(DAY):
        return Curve()
    past = len(grid.logs)
    first = int((now - grid.end) / grid.step)
    ahead = math.ceil((now + min(max(span, 0.0), WEEK) - grid.end) / grid.step)
    logs = np.append(grid.logs, np.full(ahead, np.nan))
    usual = or_else(
        seasonal_mean(logs, grid.slots(WEEK), WEEKS_KEPT, trim=True),
        seasonal_mean(logs, grid.slots(DAY), 7),
    )
    level = or_else(trailing_mean(logs - usual, grid.slots(DAY)), 0.0)
    level[past:] = level[min(past, len(level) - 1)]
    errors = (logs - usual - level)[grid.warm_up() :]
    errors = errors[~np.isnan(errors)]
    margin = max(0.0, _covering(errors, CURVE_COVERAGE)) if len(errors) else 0.0
    slots = np.arange(past - 1 + first, len(logs))
    slots = slots[~np.isnan(usual[slots])]
    centre = (usual + level)[slots]
    ceiling = MOST_OVER_PEAK * grid.peak
    return Curve(
        times=tuple((grid.end + (slots - past + 1) * grid.step).tolist()),
        expected=tuple(np.minimum(grid.demand(centre), ceiling).tolist()),
        upper=tuple(np.minimum(grid.demand(centre + margin), ceiling).tolist()),
    )


def forecast_peak(history: History, now: float, span: float) -> float | None:
    """The highest demand to prepare for in the next `span` seconds. None without a forecast."""
    return max(forecast_curve(history, now, span).upper, default=None)
