"""`tw capacity`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..schemas.errors import BadInput
from . import output
from .common import Json, client

if TYPE_CHECKING:
    from ..schemas.views.capacity import Amounts, Capacity, EntitlementCapacity, WhatIf


def _what_if_option(text: str) -> Any:
    return typer.Option(help=f"For --what-if: {text}", show_default=False)


def capacity(
    entitlement: Annotated[str | None, typer.Option(help="Only this entitlement's.")] = None,
    what_if: Annotated[
        bool, typer.Option("--what-if", help="Pack today's tasks onto another type of host.")
    ] = False,
    cores: Annotated[str | None, _what_if_option("its cores.")] = None,
    memory: Annotated[str | None, _what_if_option("its memory, such as 256Gi.")] = None,
    disk: Annotated[str | None, _what_if_option("its disk. Default: enough.")] = None,
    gpus: Annotated[int | None, _what_if_option("its GPUs.")] = None,
    gpu_model: Annotated[str | None, _what_if_option("its GPU model.")] = None,
    idle_watts: Annotated[float | None, _what_if_option("watts when idle.")] = None,
    peak_watts: Annotated[
        float | None,
        typer.Option("--peak-watts", "--watts", help="For --what-if: watts when busy."),
    ] = None,
    cost: Annotated[float | None, _what_if_option("what one costs, in any unit.")] = None,
    cost_today: Annotated[float | None, _what_if_option("what one of today's hosts costs.")] = None,
    core_speed: Annotated[float | None, _what_if_option("core speed, if today's is 1.")] = None,
    as_json: Json = False,
) -> None:
    """Show quota, use, loans and stranded resources, and what a power failure would leave.

    Example: tw capacity --what-if --cores 36 --memory 256Gi --idle-watts 140 --peak-watts 480
    """
    host_type = {
        "cores": cores,
        "memory": memory,
        "disk": disk,
        "gpus": gpus,
        "gpu_model": gpu_model,
        "idle_watts": idle_watts,
        "peak_watts": peak_watts,
        "cost": cost,
        "cost_today": cost_today,
        "core_speed": core_speed,
    }
    if not what_if and all(value is None for value in host_type.values()):
        (output.print_json if as_json else _print_report)(client().fleet.capacity(entitlement))
    elif cores is None or memory is None:
        raise BadInput("--what-if needs the host type's --cores and --memory")
    else:
        answer = client().fleet.what_if(entitlement, **host_type)
        (output.print_json if as_json else _print_what_if)(answer)


def _amounts(amounts: "Amounts | None") -> str:
    if amounts is None or not (amounts.cpu or amounts.memory or amounts.gpu):
        return ""
    memory = ("-" if amounts.memory < 0 else "") + output.size(abs(amounts.memory))
    gpus = f", {output.cores(amounts.gpu)} GPUs" if amounts.gpu else ""
    return f"{output.cores(amounts.cpu)} cores, {memory}{gpus}"


def _of_quota(field: str, show: Callable[[int], str]) -> Callable[["EntitlementCapacity"], str]:
    def cell(row: "EntitlementCapacity") -> str:
        if field == "hosts" and row.shares:
            return f"{row.shares}'s"
        quota = getattr(row.quota, field)
        return show(getattr(row.used, field)) + ("" if quota is None else f"/{show(quota)}")

    return cell


def _print_report(report: "Capacity") -> None:
    output.print_table(
        report.entitlements,
        {
            "entitlement": lambda row: row.name,
            "hosts": _of_quota("hosts", str),
            "cores": _of_quota("cpu", output.cores),
            "measured": lambda row: output.cores(round(row.cpu_measured, -2)),
            "memory": _of_quota("memory", output.size),
            **output.fields("offered", "lent", "borrowed"),
            "stranded": lambda row: _amounts(row.stranded),
            "spare after a power loss": lambda row: _amounts(row.spare_after_loss),
        },
    )
    free, loss = report.free, report.worst_loss
    output.say()
    size = f" ({_amounts(free.capacity)})" if free.hosts else ""
    lent = f", and {free.lent:,} more on loan" if free.lent else ""
    output.say(f"Free pool: {output.plural(free.hosts, 'host')}{size}{lent}.")
    if loss:
        place = "/".join(filter(None, [loss.datacenter, loss.power_domain])) or "unnamed"
        output.say(
            f"Losing the worst power domain ({place}, {output.plural(loss.hosts_lost, 'host')}) "
            f"leaves {output.plural(loss.hosts_left, 'host')}, with "
            f"{_amounts(loss.spare) or 'nothing'} to spare."
        )
        displaced = f"It displaces {output.plural(loss.tasks_displaced, 'task')}"
        if loss.unplaced:
            output.say(f"{displaced}. These do not fit elsewhere: {_tasks(loss.unplaced)}.")
        elif loss.tasks_displaced:
            output.say(f"{displaced}, and there is room for all.")


def _tasks(by_job: dict[str, int]) -> str:
    return ", ".join(f"{count:,} of {job}" for job, count in by_job.items())


def _print_what_if(answer: "WhatIf") -> None:
    def cell(footprint: object, field: str) -> str:
        value = getattr(footprint, field)
        return "unknown" if value is None else f"{round(value, 2 * (field == 'cost')):,.12g}"

    def change(field: str) -> str:
        before, after = getattr(answer.today, field), getattr(answer.proposed, field)
        return f"{after / before - 1:+.0%}" if before and after is not None else ""

    output.print_table(
        ["hosts", "watts", "cost"],
        {
            "": str,
            "today": lambda field: cell(answer.today, field),
            "what if": lambda field: cell(answer.proposed, field),
            "change": change,
        },
    )
    if answer.unplaced:
        output.say(
            f"These tasks do not fit that type, and are left out: {_tasks(answer.unplaced)}."
        )
