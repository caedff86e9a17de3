"""`tw metric`."""

import math
from datetime import UTC, datetime
from typing import Annotated

import typer

from ..formats.inputs import input_name, read_input
from ..schemas.errors import BadInput
from . import output
from .common import JobName, Json, client, group, seconds

app = group("Send metrics to the autoscaler, and show its decisions.")
sources = group("Register the Prometheus servers that jobs may scale on.")
app.add_typer(sources, name="source")

_MAX_BYTES = 64 * 2**20
_Metric = Annotated[str, typer.Argument(metavar="NAME", help="As in the job's `autoscale`.")]
_Source = Annotated[str, typer.Argument(metavar="NAME")]


@app.command(context_settings={"ignore_unknown_options": True})
def push(job: JobName, name: _Metric, value: float, as_json: Json = False) -> None:
    """Report a job's total demand. The value is valid for five minutes.

    Example: tw metric push web requests 1200
    """
    if not 0 <= value < math.inf:
        raise BadInput(f"demand must be a number of 0 or more, not {value:g}")
    pushed = client().metrics.push(job, name, value)
    output.report(as_json, pushed, f"job {job}: {name} is {value:.10g}")


@app.command()
def load(
    job: JobName,
    name: _Metric,
    file: Annotated[str, typer.Argument(help="CSV with the columns timestamp and value, or -.")],
    as_json: Json = False,
) -> None:
    """Load a job's past demand, so that it has a forecast from the start.

    Example: tw metric load web requests last-month.csv
    """
    from ..formats.encoding import check_size
    from ..formats.series import read_samples

    data = read_input(file, _MAX_BYTES)
    check_size(len(data), _MAX_BYTES, input_name(file))
    samples = read_samples(data, input_name(file))
    if not samples:
        raise BadInput(f"{input_name(file)} has no samples")
    timed = [(datetime.fromtimestamp(at, UTC), value) for at, value in samples]
    done = client().metrics.load(job, name, timed)
    old = f"; {done.too_old:,} older than five weeks were left out" if done.too_old else ""
    output.report(as_json, done, f"job {job}: loaded {output.plural(done.recorded, 'sample')}{old}")


@app.command()
def show(
    job: JobName,
    since: Annotated[
        float | None,
        typer.Option(parser=seconds, metavar="DURATION", help="How far back. Default: 1d."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a job's demand, forecast and count over time.

    Example: tw metric show web --since 2h
    """
    chart = client().metrics.chart(job, since)
    if as_json:
        output.print_json(chart)
        return
    output.say(chart.status.reason)
    output.print_section(
        chart.past + chart.ahead,
        {
            "time": lambda point: point.at,
            chart.metric: lambda point: _figure(point.demand),
            "forecast": lambda point: _figure(point.forecast),
            "tasks": lambda point: point.count,
        },
    )


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@sources.command()
def add(name: _Source, url: str, as_json: Json = False) -> None:
    """Register a Prometheus server under a name, or change its address. Admins only.

    Example: tw metric source add main http://prometheus.example.com:9090
    """
    source = client().metrics.add_source(name, url)
    output.report(as_json, source, f"metric source {name}: {source.url}")


@sources.command("list")
def list_sources(as_json: Json = False) -> None:
    """List the named Prometheus servers.

    Example: tw metric source list
    """
    columns = output.fields("name", "url", "author", "created_at")
    output.print_list(as_json, client().metrics.sources(), columns, "No metric sources.")


@sources.command()
def remove(name: _Source, as_json: Json = False) -> None:
    """Remove a Prometheus server that no job scales on.

    Example: tw metric source remove main
    """
    output.report(as_json, client().metrics.remove_source(name), f"metric source {name}: removed")
