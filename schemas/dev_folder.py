"""Where the dev stack lives, and how clients find it."""

import os
from pathlib import Path


def default_dev_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (state if state.is_absolute() else Path.home() / ".local/state") / "opentwine/dev"


def read_dev_env(folder: Path) -> dict[str, str]:
    """Returns the variables in the folder's `env` file, or none if its stack is not ready."""
    try:
        lines = (folder / "env").read_text().splitlines()
    except OSError:
        return {}
    pairs = (line.split("=", 1) for line in lines if "=" in line)
    # A value that holds JSON is quoted for the shell.
    return {name: value.strip("'") for name, value in pairs}
