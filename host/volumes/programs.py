"""Runs rsync and restic, which may take hours and print their progress."""

import asyncio
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..commands import exit_code, running
from ..containers.tools import tool_environment
from ..driver import ExecCommand, SetupError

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
    given: bytes = b"",
    name: str = "",
) -> Outcome:
    """The program ends if this is cancelled, and also if the agent dies."""

    async def write(stream: asyncio.StreamWriter) -> None:
        stream.write(given)
        stream.close()

    async def read_lines(stream: asyncio.StreamReader) -> None:
        rest = b""
        while data := await stream.read(2**16):
            *lines, rest = re.split(b"[\r\n]", rest[-(2**16) :] + data)
            for line in filter(None, lines):
                on_line(line)

    async def read_errors(stream: asyncio.StreamReader) -> bytes:
        kept = b""
        while data := await stream.read(2**16):
            kept = (kept + data)[:_KEPT_ERRORS]
        return kept

    async with running(command) as process:
        assert process.stdin and process.stdout and process.stderr
        _, _, errors = await asyncio.gather(
            write(process.stdin), read_lines(process.stdout), read_errors(process.stderr)
        )
        code = await exit_code(process)
    return Outcome(name or command.argv[0], code, errors.decode(errors="replace"))
