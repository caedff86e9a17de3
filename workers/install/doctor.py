"""`tw doctor`: checks the control plane and the agent on this machine. It changes nothing."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from ...schemas.errors import Refusal
from . import env_files
from .findings import Finding, problem
from .host_checks import check_agent
from .layout import Layout
from .steps import SERVICE_PATH


def examine(layout: Layout) -> Iterator[Finding]:
    """Without an installation, it takes the settings from the environment."""
    shell = {name: value for name, value in os.environ.items() if name.startswith(("TW_", "PG"))}
    is_server = layout.control_env.exists() or "TW_DATABASE_URL" in shell
    if is_server:
        # The control plane's modules are slow to import, and a host does not need them.
        from .server_checks import check_server

        yield from _with_settings(layout.control_env, shell, lambda env: check_server(layout, env))
    if layout.agent_env.exists() or not is_server:
        yield from _with_settings(layout.agent_env, shell, lambda env: check_agent(layout, env))


def _with_settings(
    file: Path, shell: dict[str, str], check: Callable[[Mapping[str, str]], Iterable[Finding]]
) -> Iterator[Finding]:
    installed = file.exists()
    if installed and not os.access(file, os.R_OK):
        yield problem("settings", f"only root may read {file}", "Run `sudo tw doctor`.")
        return
    if installed and file.stat().st_mode & 0o077:
        yield problem("settings", f"other users can read {file}", f"Run `chmod 600 {file}`.")
    try:
        values = env_files.values_in(file) | {"PATH": SERVICE_PATH} if installed else shell
        with env_files.as_environment(values):
            yield from check(values)
    except Refusal as refusal:
        where = file if installed else "the environment"
        yield problem("settings", str(refusal), f"Correct it in {where}.")
