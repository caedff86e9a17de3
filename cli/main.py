"""`tw`. A command's module is imported only when that command runs."""

import os
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from ..schemas.errors import BadInput, Refusal
from .output import printable

# Each is a function or a Typer, as `module:name`. Several Typers make one group together.
COMMANDS: dict[str, tuple[str, ...]] = {
    "validate": ("apply:validate",),
    "plan": ("apply:plan",),
    "apply": ("apply:apply",),
    "import": ("importing:app",),
    "job": ("job:app", "job_commands:app", "top:app"),
    "logs": ("logs:logs",),
    "exec": ("inside:execute",),
    "debug": ("inside:debug",),
    "cp": ("inside:copy",),
    "endpoints": ("endpoints:endpoints",),
    "events": ("events:events",),
    "ui": ("ui:ui",),
    "volume": ("volume:app",),
    "secret": ("secret:app",),
    "notification": ("notification:app",),
    "host": ("host:app", "maintenance:host_app"),
    "maintenance": ("maintenance:app",),
    "entitlement": ("entitlement:app", "shard:entitlement_commands"),
    "profile": ("profile:app",),
    "metric": ("metric:app",),
    "capacity": ("capacity:capacity",),
    "rebalance": ("rebalance:rebalance",),
    "power": ("power:app",),
    "shard": ("shard:app",),
    "region": ("region:app",),
    "recovery": ("recovery:app",),
    "stray": ("recovery:stray_app",),
    "login": ("login:login",),
    "logout": ("login:logout",),
    "token": ("token:app",),
    "demo": ("demo:demo",),
    "dev": ("dev:app",),
    "server": ("processes:server",),
    "broker": ("processes:broker",),
    "scheduler": ("processes:scheduler",),
    "agent": ("agent:agent",),
    "controller": ("controller:controller",),
    "migrate": ("processes:migrate",),
    "bootstrap": ("bootstrap:bootstrap",),
    "health": ("bootstrap:health",),
    "install": ("install:app",),
    "doctor": ("install:doctor",),
}
_HELP_FLAGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def _load(name: str) -> Any:
    parts = [
        getattr(import_module(f".{module}", __package__), attribute)
        for module, attribute in (target.split(":") for target in COMMANDS[name])
    ]
    holder = typer.Typer(add_completion=False, rich_markup_mode=None)
    if isinstance(parts[0], typer.Typer):
        for more in parts[1:]:
            parts[0].add_typer(more)
        holder.add_typer(parts[0], name=name)
    else:
        holder.command(name)(parts[0])
    return typer.main.get_group(holder).commands[name]


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # For an unknown name, load every command so that Typer can suggest the closest.
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:
            if name not in self.commands:
                self.commands[name] = _load(name)
        return self.commands.get(cmd_name)


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings=_HELP_FLAGS,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("tw", import_module("opentwine").__version__)
        raise typer.Exit


@app.callback()
def tw(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release."),
    ] = False,
) -> None:
    """OpenTwine runs services on a pool of hosts, and asks them before it stops anything.

    The server is the one in TW_URL and TW_TOKEN, or else the running `tw dev`, or else the one of
    your last `tw login`.
    Exit codes: 0 done, 1 the operation failed, 2 bad input.

    Example: tw apply web.yaml
    """


def _fail(code: int, message: str) -> NoReturn:
    print(f"error: {printable(message, lines=True)}", file=sys.stderr)
    sys.exit(code)


def main() -> None:
    # Keep httpx from importing its own CLI, with Rich and Pygments: a third of our start-up time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tw")
    except Refusal as refusal:
        _fail(2 if isinstance(refusal, BadInput) else 1, str(refusal))
    except Exception as error:
        if os.environ.get("TW_DEBUG"):
            raise
        _fail(1, f"{type(error).__name__}: {error} (TW_DEBUG=1 shows where)")
