"""How many tasks a job needs: `decide` for now, `forecast_curve` and `peak_count` for later."""

from .decision import count_for, decide, peak_count
from .forecast import forecast_curve, forecast_peak
from .grid import HISTORY_SPAN
from .model import Curve, Decision, Forecast, History, Policy, Reading, State

__all__ = [
    "HISTORY_SPAN",
    "Curve",
    "Decision",
    "Forecast",
    "History",
    "Policy",
    "Reading",
    "State",
    "count_for",
    "decide",
    "forecast_curve",
    "forecast_peak",
    "peak_count",
]
