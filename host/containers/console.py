"""Asks runc for a terminal. Its size can only be given in a process's configuration file."""

import contextlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...schemas.messages.streams import Terminal


def _on_terminal(process: dict[str, Any], terminal: Terminal) -> dict[str, Any]:
    others = [line for line in process["env"] if not line.startswith("TERM=")]
    return process | {
        "terminal": True,
        "consoleSize": {"height": terminal.rows, "width": terminal.columns},
        "env": [*others, f"TERM={terminal.term}"],
    }


@contextlib.contextmanager
def for_exec(
    bundle: Path, argv: list[str], terminal: Terminal, socket: Path
) -> Iterator[list[str]]:
    """`argv` is a `runc exec` that ends with `-- CONTAINER COMMAND...`."""
    end = argv.index("--")
    process = json.loads((bundle / "config.json").read_bytes())["process"]
    file = bundle / f"process-{secrets.token_hex(8)}.json"
    file.write_text(json.dumps(_on_terminal(process, terminal) | {"args": argv[end + 2 :]}))
    try:
        yield [*argv[:end], f"--console-socket={socket}", f"--process={file}", *argv[end : end + 2]]
    finally:
        file.unlink(missing_ok=True)


@contextlib.contextmanager
def for_run(bundle: Path, argv: list[str], terminal: Terminal, socket: Path) -> Iterator[list[str]]:
    """`argv` is a `runc run` that ends with the container's id."""
    config = json.loads((bundle / "config.json").read_bytes())
    config["process"] = _on_terminal(config["process"], terminal)
    (bundle / "config.json").write_text(json.dumps(config))
    yield [*argv[:-1], f"--console-socket={socket}", argv[-1]]
