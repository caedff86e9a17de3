"""Runs rsync and restic, which may take hours and print their progress."""

import asyncio
import re
import shutil
from asyncio.subprocess import DEVNULL
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..commands import exit_code, running
from ..containers.tools import tool_environment
from ..driver import ExecCommand
from ..errors import SetupError

_KEPT_ERRORS = 64 * 1024
_LINES_SHOWN = 3


@dataclass(frozen=True)
class Outcome:
    program: str
    code: int
    errors: str

    def require(self, *allowed: int) -> None:
        """Raises unless the exit code is 0 or one of these."""
        if self.code and self.code not in allowed:
            lines = [line.strip() for line in self.errors.splitlines() if line.strip()]
            if full := [line for line in lines if "no space left" in line.lower()]:
                raise SetupError(f"the disk is full ({full[0][:500]})")
            said = " ".join(lines[:_LINES_SHOWN])[:1000]
            raise SetupError(f"{self.program} exited with code {self.code}: {said}".rstrip(": "))


def command_for(
    argv: Sequence[str | Path], env: Mapping[str, str] | None = None, cwd: Path = Path("/")
) -> ExecCommand:
    if not shutil.which(argv[0]):
        raise SetupError(f"{argv[0]} is not installed on this host")
    return ExecCommand([*map(str, argv)], {**tool_environment(), **(env or {})}, cwd)


async def run_program(
    command: ExecCommand,
    on_line: Callable[[bytes], None] = lambda line: None,
    name: str = "",
    is_harmless: Callable[[bytes], bool] = lambda line: False,
) -> Outcome:
    """The program ends if this is cancelled, and also if the agent dies.

    `on_line` gets its output. Lines of its errors that are harmless are left out of the outcome.
    """
    errors = bytearray()

    def note_error(line: bytes) -> None:
        if len(errors) < _KEPT_ERRORS and not is_harmless(line):
            errors.extend(line + b"\n")

    async with running(command, DEVNULL) as process:
        assert process.stdout and process.stderr
        await asyncio.gather(
            _read_lines(process.stdout, on_line), _read_lines(process.stderr, note_error)
        )
        code = await exit_code(process)
    return Outcome(name or command.argv[0], code, errors.decode(errors="replace"))


async def _read_lines(stream: asyncio.StreamReader, on_line: Callable[[bytes], None]) -> None:
    rest = b""
    while data := await stream.read(2**16):
        *lines, rest = re.split(b"[\r\n]", rest[-(2**16) :] + data)
        for line in filter(None, lines):
            on_line(line)
    if rest:
        on_line(rest)
