"""Runs a command on a pseudo-terminal."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import socket
import struct
import tempfile
import termios
from collections.abc import AsyncIterator
from pathlib import Path
from subprocess import DEVNULL

from ..schemas.messages.streams import Terminal, WindowSize
from .commands import running
from .containers.tools import last_error_line
from .driver import ExecCommand
from .errors import SetupError
from .waiting import until_ready

_READ_BYTES = 64 * 1024


def _set_size(descriptor: int, size: WindowSize) -> None:
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))


class Pty:
    """The agent's side of a command's terminal."""

    def __init__(self, master: int, process: asyncio.subprocess.Process) -> None:
        os.set_blocking(master, False)
        self._master, self.process = master, process
        self._readable = asyncio.Event()
        self._exited = asyncio.create_task(process.wait())
        self._exited.add_done_callback(lambda _: self._readable.set())

    def resize(self, size: WindowSize) -> None:
        _set_size(self._master, size)

    async def read(self) -> bytes:
        """Returns b"" once the command has exited and all of its output has been read."""
        while True:
            # A command that prints without a pause must not keep the agent from other work.
            await asyncio.sleep(0)
            try:
                return os.read(self._master, _READ_BYTES)
            except BlockingIOError:
                if self._exited.done():
                    return b""
                await until_ready(self._master, self._readable)
            except OSError:  # No process has the terminal open any longer.
                return b""

    async def write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._master, data) :]
            except BlockingIOError:
                await until_ready(self._master, to_write=True)
            except OSError:
                return


@contextlib.asynccontextmanager
async def in_terminal(command: ExecCommand, terminal: Terminal) -> AsyncIterator[Pty]:
    """Like `commands.running`. Leaving the block hangs up, so the command first gets SIGHUP."""
    async with contextlib.AsyncExitStack() as stack:
        start = _start_container if command.with_console else _start_process
        master, process = await start(command, terminal, stack)
        stack.callback(os.close, master)
        yield Pty(master, process)


async def _start_process(
    command: ExecCommand, terminal: Terminal, stack: contextlib.AsyncExitStack
) -> tuple[int, asyncio.subprocess.Process]:
    master, slave = os.openpty()
    try:
        _set_size(master, terminal)
        command = dataclasses.replace(command, env=command.env | {"TERM": terminal.term})
        return master, await stack.enter_async_context(running(command, slave, slave, slave))
    except BaseException:
        os.close(master)
        raise
    finally:
        os.close(slave)


async def _start_container(
    command: ExecCommand, terminal: Terminal, stack: contextlib.AsyncExitStack
) -> tuple[int, asyncio.subprocess.Process]:
    """runc makes the terminal inside the container, and sends its master to our socket."""
    assert command.with_console
    # The path of a socket is limited to 107 bytes, which a task's own folder may exceed.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/console")
        listener.listen()
        listener.setblocking(False)
        argv = stack.enter_context(command.with_console(terminal, Path(folder, "console")))
        started = running(dataclasses.replace(command, argv=argv), DEVNULL, DEVNULL)
        process = await stack.enter_async_context(started)
        assert process.stderr
        ready = asyncio.Event()
        errors = asyncio.create_task(process.stderr.read(_READ_BYTES))
        errors.add_done_callback(lambda _: ready.set())
        try:
            await until_ready(listener.fileno(), ready)
            with contextlib.suppress(BlockingIOError), listener.accept()[0] as connection:
                connection.setblocking(False)
                await until_ready(connection.fileno())
                for master in socket.recv_fds(connection, 4096, 1)[1]:
                    os.set_inheritable(master, False)
                    return master, process
            raise SetupError(last_error_line(await errors) or "runc made no terminal")
        finally:
            errors.cancel()
