"""A job's history on evenly spaced slots, so that "a week ago" is an index."""

from dataclasses import dataclass

import numpy as np

from .model import Floats, History

DAY = 86400.0
WEEK = 7 * DAY
WEEKS_KEPT = 4
# How much history is worth storing and passing in.
HISTORY_SPAN = (WEEKS_KEPT + 1) * WEEK
# Roughly how long new tasks take to start serving. Finer samples are merged by their maximum.
FINEST_STEP = 300.0
# Samples further apart than this are not interpolated.
COARSEST_STEP = 7200.0


@dataclass(frozen=True)
class Grid:
    step: float
    # The time of the last slot.
    end: float
    # log(demand + offset), NaN in gaps. In logarithms, growth and errors are shares of demand.
    logs: Floats
    # Keeps noise in nearly idle hours from looking like huge relative changes.
    offset: float
    peak: float

    def slots(self, seconds: float) -> int:
        return max(1, round(seconds / self.step))

    def warm_up(self) -> int:
        """How many early slots to leave out of a fit, since they have no earlier week to use."""
        week = self.slots(WEEK)
        return min(week, max(0, len(self.logs) - week))

    def demand(self, logs: Floats) -> Floats:
        return np.maximum(np.exp(logs) - self.offset, 0.0)


def usual_step(times: Floats) -> float:
    gaps = np.diff(np.sort(times)[-64:])
    gaps = np.sort(gaps[gaps > 0])
    return max(FINEST_STEP, float(gaps[len(gaps) // 2])) if len(gaps) else FINEST_STEP


def filled_in(history: History) -> History:
    """Interpolates ordered samples at the finest step, to match the history that is stored.

    Otherwise a coarse history would be mostly gaps. Real gaps in the samples are kept.
    """
    times, values = np.asarray(history.times, float), np.asarray(history.values, float)
    step = usual_step(times)
    if not FINEST_STEP < step <= COARSEST_STEP:
        return history
    between = np.arange(times[0], times[-1], FINEST_STEP)
    before = np.searchsorted(times, between, side="right") - 1
    between = between[np.diff(times)[before] < 1.5 * step]
    return History(np.append(times, between), np.append(values, np.interp(between, times, values)))


def make_grid(history: History, now: float, live: tuple[float, float] | None = None) -> Grid | None:
    """The grid that ends at the newest sample, or at `live`, a (time, demand) newer than all."""
    times = np.asarray(history.times, dtype=float)
    values = np.asarray(history.values, dtype=float)
    usable = np.isfinite(values) & (values >= 0) & (times <= now) & (times > now - HISTORY_SPAN)
    times, values = times[usable], values[usable]
    if not len(times) or not values.any():
        return None
    step = usual_step(times)
    if live:
        times, values = np.append(times, live[0]), np.append(values, live[1])
    end = float(times.max())
    ago = ((end - times) / step + 0.5).astype(np.intp)
    demand = np.full(ago.max() + 1, -1.0)
    np.maximum.at(demand, len(demand) - 1 - ago, values)
    demand[demand < 0] = np.nan
    offset = 0.1 * float(values.mean())
    return Grid(step, end, np.log(demand + offset), offset, float(values.max()))


def shifted(series: Floats, slots: int) -> Floats:
    """Each slot's value `slots` earlier."""
    result = np.full(len(series), np.nan)
    if slots < len(series):
        result[slots:] = series[: len(series) - slots]
    return result


def seasonal_mean(series: Floats, period: int, periods: int, trim: bool = False) -> Floats:
    """Each slot's mean over the same slot of earlier periods. NaN where there is none.

    `trim` drops the largest and smallest of three or more, so that a holiday is not repeated.
    """
    size = len(series)
    known = ~np.isnan(series)
    filled = np.where(known, series, 0.0)
    total, count = np.zeros(size), np.zeros(size)
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    for lag in range(period, min(size, period * periods + 1), period):
        total[lag:] += filled[:-lag]
        count[lag:] += known[:-lag]
        if trim:
            np.fmin(low[lag:], series[:-lag], out=low[lag:])
            np.fmax(high[lag:], series[:-lag], out=high[lag:])
    if trim:
        enough = count >= 3
        total[enough] -= low[enough] + high[enough]
        count[enough] -= 2
    return total / np.where(count > 0, count, np.nan)


def trailing_mean(series: Floats, slots: int) -> Floats:
    """Each slot's mean over the `slots` before it. NaN where all of them are gaps."""
    known = ~np.isnan(series)
    total, count = np.zeros(len(series)), np.zeros(len(series))
    np.cumsum(np.where(known, series, 0.0)[:-1], out=total[1:])
    np.cumsum(known[:-1], out=count[1:])
    total[slots:] -= total[:-slots].copy()
    count[slots:] -= count[:-slots].copy()
    return total / np.where(count > 0, count, np.nan)


def or_else(series: Floats, fallback: Floats | float) -> Floats:
    return np.where(np.isnan(series), fallback, series)
