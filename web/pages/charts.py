"""Line charts, laid out here and drawn as SVG by `chart.html`. Positions are percentages."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...schemas.messages.relay import HISTORY_STEP_SECONDS
from ...schemas.units import GIB, MIB
from ...schemas.views.fleet import HostsAt
from ...schemas.views.metrics import ChartPoint, ScalingChart
from ...schemas.views.usage import TaskUsageView, UsagePoint
from .wording import compact, moment

Span = Literal["1h", "1d", "7d", "30d"]
SECONDS: dict[Span, int] = {"1h": 3600, "1d": 86400, "7d": 7 * 86400, "30d": 30 * 86400}

_TIME_LABELS = 5


class Series(NamedTuple):
    label: str
    # CSS classes for a colour and a stroke. No two series of a chart differ only in colour.
    style: str
    # Times and values. None leaves a gap: a missing reading is not zero.
    points: Sequence[tuple[float, float | None]]
    stepped: bool = False


class Line(NamedTuple):
    label: str
    style: str
    path: str


@dataclass(frozen=True)
class Chart:
    title: str
    # A text description, for screen readers.
    summary: str
    lines: list[Line]
    values: list[tuple[float, str]]
    times: list[tuple[float, str]]
    now: float | None


def value_ticks(peak: float, whole: bool) -> list[float]:
    """Two to five round values, from 0 to at least `peak`."""
    if peak <= 0:
        return [0, 1]
    power = 10.0 ** math.floor(math.log10(peak / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= peak)
    step = max(step, 1) if whole else step
    return [step * at for at in range(math.ceil(peak / step) + 1)]


def _path(series: Series, start: float, length: float, top: float) -> str:
    parts, drawing = [], False
    for at, value in series.points:
        if value is not None:
            x, y = f"{100 * (at - start) / length:.2f}", f"{100 - 100 * value / top:.2f}"
            onward = f"H{x}V{y}" if series.stepped else f"L{x} {y}"
            # `h0` makes a lone point visible.
            parts.append(onward if drawing else f"M{x} {y}h0")
        drawing = value is not None
    return "".join(parts)


def line_chart(
    title: str, series: Sequence[Series], *, whole: bool = False, now: float | None = None
) -> Chart | None:
    """None if there is no value to draw."""
    known = [(each, [v for _, v in each.points if v is not None]) for each in series]
    known = [(each, values) for each, values in known if values]
    if not known:
        return None
    times = [at for each in series for at, _ in each.points]
    length = max(max(times) - min(times), 60)
    start = max(times) - length
    ticks = value_ticks(max(max(values) for _, values in known), whole)
    form = "%H:%M:%S" if length < 600 else "%H:%M" if length < 2 * 86400 else "%b %d"
    shares = [at / (_TIME_LABELS - 1) for at in range(_TIME_LABELS)]
    return Chart(
        title=title,
        summary="; ".join(
            f"{each.label} between {compact(min(values))} and {compact(max(values))}"
            for each, values in known
        ),
        lines=[Line(s.label, s.style, _path(s, start, length, ticks[-1])) for s, _ in known],
        values=[(round(100 - 100 * tick / ticks[-1], 2), compact(tick)) for tick in ticks],
        times=[(100 * share, moment(start + share * length).strftime(form)) for share in shares],
        now=round(100 * (now - start) / length, 2) if now and now < max(times) else None,
    )


def scaling_charts(scaling: ScalingChart) -> list[Chart]:
    """Load with its forecast, and below it the count, over the same times."""
    unit, scale = ("cores", 1000) if scaling.metric == "cpu" else (scaling.metric, 1)
    past, ahead = scaling.past, scaling.ahead

    def of(points: list[ChartPoint], field: str, by: int = 1) -> list[tuple[float, float | None]]:
        values = [(point.at.timestamp(), getattr(point, field)) for point in points]
        return [(at, None if value is None else value / by) for at, value in values]

    now = ahead[0].at.timestamp() if ahead else None
    load = [
        Series("load", "tone-busy", of(past, "demand", scale)),
        Series("forecast", "tone-warn dashed", of(past + ahead, "forecast", scale)),
    ]
    count = [
        Series("count", "tone-good", of(past, "count"), stepped=True),
        Series("expected", "tone-good dashed", of(ahead, "count"), stepped=True),
    ]
    charts = (
        line_chart(f"Load ({unit})", load, now=now),
        line_chart("Tasks", count, whole=True, now=now),
    )
    return [chart for chart in charts if chart]


def hosts_chart(history: list[HostsAt], quota: int | None) -> Chart | None:
    series = [
        Series(label, style, [(each.at, getattr(each, label)) for each in history], stepped=True)
        for label, style in (
            ("held", "tone-busy"),
            ("lent", "tone-warn dotted"),
            ("borrowed", "tone-good dotted thick"),
        )
        if label == "held" or any(getattr(each, label) for each in history)
    ]
    if series[-1].label == "borrowed" and all(each.held == each.borrowed for each in history):
        series = [series[0]._replace(label="borrowed")]
    limit = Series("current quota", "tone-idle dashed", [(each.at, quota) for each in history])
    return line_chart("Hosts", [*series, limit], whole=True)


def usage_charts(points: list[UsagePoint], task: TaskUsageView) -> list[Chart]:
    """CPU and memory, each beside what the task has requested."""
    gibibytes = max([task.memory_requested, *(point.memory for point in points)]) >= 4 * GIB
    unit, size = ("GiB", GIB) if gibibytes else ("MiB", MIB)
    # Hosts measure once in each heartbeat interval, which may be longer than a step.
    gaps = sorted((b.at - a.at).total_seconds() for a, b in itertools.pairwise(points))
    longest = 2.5 * max(gaps[len(gaps) // 2] if gaps else 0, HISTORY_STEP_SECONDS)

    def chart(title: str, values: list[float], requested: float) -> Chart | None:
        used: list[tuple[float, float | None]] = []
        for point, value in zip(points, values, strict=True):
            at = point.at.timestamp()
            if used and at - used[-1][0] > longest:
                used.append((at, None))
            used.append((at, value))
        limit = [(at, requested or None) for at, _ in used[:1] + used[-1:]]
        series = [Series("used", "tone-busy", used), Series("requested", "tone-idle dashed", limit)]
        return line_chart(title, series)

    charts = (
        chart("CPU (cores)", [point.cpu for point in points], task.cpu_requested),
        chart(f"Memory ({unit})", [p.memory / size for p in points], task.memory_requested / size),
    )
    return [each for each in charts if each]
