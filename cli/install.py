"""`tw install` and `tw doctor`."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..formats.inputs import read_input
from ..schemas.errors import BadInput, Conflict, Refusal
from . import host_options, output
from .common import Json, assignments, group, seconds

if TYPE_CHECKING:
    from ..workers.install.steps import Plan

app = group("Set this machine up as a server or a host, under systemd.")


def _option(text: str, metavar: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **more)


Set = Annotated[
    list[str] | None,
    _option("Any other setting. Repeat it for more. No value removes it.", "NAME=VALUE", "--set"),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the steps, and change nothing.")]
Uninstall = Annotated[
    bool, typer.Option("--uninstall", help="Stop and remove the units. All data and keys stay.")
]
Wait = Annotated[
    float, typer.Option(parser=seconds, metavar="DURATION", help="For each service to come up.")
]


@app.command()
def server(
    address: Annotated[
        list[str] | None,
        _option("How hosts reach this machine. Repeat it for more. Default: its IP.", "NAME"),
    ] = None,
    database_url: Annotated[
        str | None, _option("Your PostgreSQL. Default: an embedded one.", "URL")
    ] = None,
    temporal: Annotated[
        str | None, _option("Your Temporal. Default: an embedded one.", "HOST:PORT")
    ] = None,
    region: Annotated[str | None, _option("The region's name. Default: local.", "NAME")] = None,
    settings: Set = None,
    backups: Annotated[
        bool | None, typer.Option(help="Back the databases up every night.", show_default="on")
    ] = None,
    restore: Annotated[
        Path | None, _option("Switch the embedded PostgreSQL to this backup.", "FILE")
    ] = None,
    uninstall: Uninstall = False,
    dry_run: DryRun = False,
    timeout: Wait = "5m",  # type: ignore[assignment]
    as_json: Json = False,
) -> None:
    """Make this machine a region's control plane, and print the line that joins a host.

    Run it again to upgrade, to change a setting or to get a new line. Other settings are kept.

    Example: tw install server --address tw.example.com
    """
    from ..workers.install import server as installer
    from ..workers.install.layout import Layout

    flags = {"TW_DATABASE_URL": database_url, "TW_TEMPORAL_SERVER": temporal, "TW_REGION": region}
    changes, layout = _changes(flags, settings), Layout()
    if uninstall:
        _refuse_with_uninstall(changes or address or restore or backups is not None)
        if _carry_out(installer.plan_removal(layout), {}, dry_run, as_json):
            output.say(f"The control plane is removed. {layout.config} and {layout.data} are kept.")
        return
    request = installer.Request(changes, address or (), backups, restore, timeout)
    installation = installer.Installation(layout, request)
    plan = installation.make_plan()
    if _carry_out(plan, installation.values, dry_run, as_json):
        output.say(f"\nThe region is up at {plan.results['url']}.")
        if restore:
            output.say("It may be paused after the restore: run `tw recovery status`.")
        if "admin_env" in plan.results:
            output.say(f"To use `tw` here as its admin: . {plan.results['admin_env']}")
        output.say(f"Copy {layout.config} to a safe place: backups are of little use without it.")
        output.say("To add a host, run this on it as root within an hour:")
        print(f"\n{plan.results['join_command']}")


@app.command()
def agent(
    url: Annotated[str | None, _option("Servers, separated by commas.", "URL")] = None,
    join_token: Annotated[
        str | None,
        _option("Traded for a host token, and not stored.", "TOKEN", envvar="TW_JOIN_TOKEN"),
    ] = None,
    ca: Annotated[
        str | None, _option("The CA certificate, as `tw install server` prints it.", "TEXT")
    ] = None,
    ca_file: Annotated[
        Path | None, _option("The same from a file, which is copied.", "FILE")
    ] = None,
    name: Annotated[str | None, _option("Default: the host name.", "NAME")] = None,
    address: Annotated[str | None, _option("Where other hosts reach its tasks.", "ADDRESS")] = None,
    process_driver: Annotated[
        bool | None, typer.Option(help="Also run jobs that have no image.", show_default="off")
    ] = None,
    region: host_options.Region = None,
    datacenter: host_options.Datacenter = None,
    power_domain: host_options.PowerDomain = None,
    rack: host_options.Rack = None,
    hardware: host_options.Hardware = None,
    cpu: host_options.Cpu = None,
    memory: host_options.Memory = None,
    disk: host_options.Disk = None,
    label: host_options.Labels = None,
    settings: Set = None,
    packages: Annotated[bool, typer.Option(help="Install missing programs with apt.")] = True,
    uninstall: Uninstall = False,
    dry_run: DryRun = False,
    timeout: Wait = "5m",  # type: ignore[assignment]
    as_json: Json = False,
) -> None:
    """Make this machine a host. Run it again to upgrade or to change a setting: no task stops.

    Example: tw install agent --url https://tw.example.com:7700 --join-token twt_... --rack r12
    """
    from ..workers.install import agent as installer
    from ..workers.install.certificates import pem_of_word
    from ..workers.install.layout import Layout

    driver = None if process_driver is None else str(int(process_driver))
    flags = {"TW_URL": url, "TW_AGENT_NAME": name, "TW_AGENT_ADDRESS": address}
    changes, layout = _changes(flags | {"TW_AGENT_PROCESS_DRIVER": driver}, settings), Layout()
    facts = host_options.given_facts(
        region, datacenter, power_domain, rack, hardware, cpu, memory, disk, label
    )
    if uninstall:
        _refuse_with_uninstall(changes or facts or ca or ca_file)
        if _carry_out(installer.plan_removal(layout), {}, dry_run, as_json):
            output.say("The agent is removed. Its folder is kept, and its tasks keep running.")
        return
    if ca and ca_file:
        raise BadInput("give --ca or --ca-file, not both")
    authority = pem_of_word(ca) if ca else ""
    if ca_file:
        authority = read_input(str(ca_file), 2**22).decode("ascii", errors="ignore")
        if "-----BEGIN CERTIFICATE-----" not in authority:
            raise BadInput(f"{ca_file} is not a PEM certificate")
    request = installer.Request(changes, facts, join_token or "", authority, packages, timeout)
    installation = installer.Installation(layout, request)
    plan = installation.make_plan()
    if _carry_out(plan, installation.values, dry_run, as_json):
        output.say(f"\n{plan.results['name']} is a host of the region.")


def doctor(as_json: Json = False) -> None:
    """Check this machine's control plane and agent, and say how to mend each fault.

    It changes nothing, and exits with 1 if it finds a problem. A warning is not a problem.

    Example: sudo tw doctor
    """
    from ..workers.install.doctor import examine
    from ..workers.install.layout import Layout

    findings = []
    for each in examine(Layout()):
        findings.append(each)
        if not as_json:
            output.say(f"{each.level:8} {each.subject}: {each.message}")
            if each.remedy:
                output.say(f"{'':8} {each.remedy}")
    problems, warnings = (sum(f.level == it for f in findings) for it in ("problem", "warning"))
    output.report(
        as_json,
        {"problems": problems, "warnings": warnings, "findings": [*map(asdict, findings)]},
        f"{output.plural(problems, 'problem')}, {output.plural(warnings, 'warning')}.",
    )
    raise typer.Exit(1 if problems else 0)


def _changes(flags: Mapping[str, str | None], settings: list[str] | None) -> dict[str, str]:
    if "" in flags.values():
        raise BadInput("an option's value is empty: to remove a setting, use --set NAME=")
    given = {name: value for name, value in flags.items() if value}
    return assignments("--set", settings or []) | given


def _refuse_with_uninstall(given: object) -> None:
    if given:
        raise BadInput("--uninstall takes no settings")


def _carry_out(plan: "Plan", values: Mapping[str, str], dry_run: bool, as_json: bool) -> bool:
    """Returns whether the caller should now tell a person what has come of it."""
    steps = [step.description for step in plan.steps]
    report = {"dry_run": dry_run, "steps": steps, "obstacles": plan.obstacles}
    if not dry_run:
        _run(plan, values)
    if as_json:
        output.print_json(report if dry_run else report | plan.results)
    elif dry_run:
        output.say("Nothing was changed. It would:" if steps else "There is nothing to do.")
        for step in steps:
            output.say(f"  - {step}")
        for obstacle in plan.obstacles:
            output.say(f"It cannot run here yet: {obstacle}")
    return not (dry_run or as_json)


def _run(plan: "Plan", values: Mapping[str, str]) -> None:
    import fcntl

    from ..workers.install.env_files import as_environment
    from ..workers.install.steps import SERVICE_PATH

    if plan.obstacles:
        raise Refusal("cannot install: " + "; ".join(plan.obstacles))
    os.umask(0o022)
    mirror = {"TW_CONDA_CHANNEL": os.environ.get("TW_CONDA_CHANNEL", "")}
    with (
        closing(open("/run/opentwine-install.lock", "w")) as lock,
        as_environment({**values, **mirror, "PATH": SERVICE_PATH}),
    ):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict("another `tw install` is running on this machine") from None
        for step in plan.steps:
            output.note(f"- {step.description}")
            if isinstance(said := step.run(), str) and said.strip():
                output.note(f"  {said.strip()}")
