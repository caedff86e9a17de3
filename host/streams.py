"""The agent's end of streams: connects to the server that asks, and runs the command."""

import asyncio
import contextlib
import itertools
import json
import logging
import sys
import time
from pathlib import Path

import aiohttp

from ..formats.stream import CHUNK_BYTES, MAX_FRAME_BYTES, STDERR, STDOUT, TIMEOUTS, StreamEnd
from ..schemas.errors import Refusal
from ..schemas.messages.relay import OpenStream
from ..schemas.messages.streams import AGENT_PATH, Control, Copy, Run, Terminal
from ..schemas.units import format_duration
from .attempt import Attempt
from .commands import exit_code, running, while_running
from .debug_copy import run_in_copy
from .driver import ExecCommand
from .errors import SetupError, describe
from .link import ServerLink
from .monitored import monitor_environment
from .terminal import Pty, in_terminal

log = logging.getLogger(__name__)

MAX_STREAMS = 64
_FIND_SERVER_SECONDS = 6.0
_CONNECT_SECONDS = 2.0
_END_OF_FILE_KEY = b"\x04"


class Streams:
    def __init__(self, link: ServerLink) -> None:
        self._link = link
        self._open: set[asyncio.Task[None]] = set()

    async def open(self, ask: OpenStream, attempt: Attempt) -> None:
        """Returns once it has connected. The stream then needs no broker and no database."""
        if len(self._open) >= MAX_STREAMS:
            raise SetupError(f"its host has {MAX_STREAMS} streams open already")
        connected: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._serve(ask, attempt, connected))
        self._open.add(task)
        task.add_done_callback(self._open.discard)
        await asyncio.wait([connected, task], return_when=asyncio.FIRST_COMPLETED)
        if not connected.done():
            task.result()

    async def _serve(
        self, ask: OpenStream, attempt: Attempt, connected: asyncio.Future[None]
    ) -> None:
        # A load balancer may choose another server for each new connection.
        connector = aiohttp.TCPConnector(ssl=self._link.http.tls or True, force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, headers=self._link.authorization) as http,
            await self._find_server(http, ask) as socket,
        ):
            connected.set_result(None)
            await _Stream(StreamEnd(socket), attempt).serve(ask.action)

    async def _find_server(
        self, http: aiohttp.ClientSession, ask: OpenStream
    ) -> aiohttp.ClientWebSocketResponse:
        """Tries the servers in turn, until it reaches the one that holds the client."""
        urls, errors = self._link.urls, {}
        # An agent that uses TLS never sends its token without it.
        if ask.server.startswith("https:" if urls[0].startswith("https:") else "http"):
            urls = [ask.server, *urls]
        deadline = time.monotonic() + _FIND_SERVER_SECONDS
        for tries, url in enumerate(itertools.cycle(urls), 1):
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return await http.ws_connect(
                        url + AGENT_PATH + ask.stream,
                        timeout=TIMEOUTS,
                        max_msg_size=MAX_FRAME_BYTES,
                    )
            except aiohttp.ClientResponseError as error:
                errors[url] = f"{url} answered {error.status}"
            except (aiohttp.ClientError, OSError) as error:
                errors[url] = f"{url}: {str(error) or type(error).__name__}"
            if time.monotonic() > deadline:
                break
            if tries % len(urls) == 0:
                await asyncio.sleep(0.05)
        raise SetupError(
            f"its host cannot open a WebSocket to this server ({'; '.join(errors.values())}): "
            "see TW_SERVER_URL in the installation guide"
        )

    async def close(self) -> None:
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)


class _Stream:
    def __init__(self, end: StreamEnd, attempt: Attempt) -> None:
        self._end, self._attempt = end, attempt
        self._terminal: Terminal | None = None
        self._pty: Pty | None = None

    async def serve(self, action: Run | Copy) -> None:
        """Ends the command if the client goes away."""
        self._terminal = action.terminal if isinstance(action, Run) else None
        work = asyncio.create_task(self._carry_out(action))
        try:
            with contextlib.suppress(Refusal, ValueError):  # The client broke the protocol.
                async for control in self._end.controls():
                    if control.resize and self._terminal:
                        self._terminal = self._terminal.model_copy(update=dict(control.resize))
                        if self._pty:
                            self._pty.resize(control.resize)
        finally:
            work.cancel()
            await asyncio.wait([work])

    async def _carry_out(self, action: Run | Copy) -> None:
        limit = action.timeout if isinstance(action, Run) else None
        try:
            async with asyncio.timeout(limit):
                if action.kind == "debug":
                    code = await run_in_copy(self._attempt, action.command, self._run)
                else:
                    code = await self._run_in_task(action)
            last = Control(exit_code=code)
        except TimeoutError:
            last = Control(error=f"it did not finish within {format_duration(limit or 0)}")
        except Exception as error:
            if not isinstance(error, SetupError | OSError):
                log.exception("a stream of %s failed", self._attempt.folders.root.name)
            last = Control(error=describe(error))
        await self._end.send(last)

    async def _run_in_task(self, action: Run | Copy) -> int:
        attempt, ended = self._attempt, self._attempt.run_ended
        if isinstance(action, Run):
            command = await attempt.exec_command(action.command)
        else:
            command = _copier(attempt, action)
        return await while_running(ended, self._run(command))

    async def _run(self, command: ExecCommand) -> int:
        if self._terminal:
            return await self._run_in_terminal(command, self._terminal)
        async with running(command) as process, asyncio.TaskGroup() as group:
            assert process.stdin and process.stdout and process.stderr
            # Otherwise the clean-up would close it, and input that was cut short would look whole.
            stdin, process.stdin = process.stdin, None
            feeding = group.create_task(self._feed_pipe(stdin))
            errors = group.create_task(self._pass_on(process.stderr, STDERR))
            await self._pass_on(process.stdout, STDOUT)
            await errors
            code = await exit_code(process)
            feeding.cancel()
        return code

    async def _pass_on(self, output: asyncio.StreamReader, number: int) -> None:
        while data := await output.read(CHUNK_BYTES):
            await self._end.write(number, data)

    async def _feed_pipe(self, pipe: asyncio.StreamWriter) -> None:
        while frame := await self._end.read():
            # What a command no longer reads is dropped.
            with contextlib.suppress(ConnectionError):
                if not pipe.is_closing():
                    pipe.write(frame[1])
                    await pipe.drain()
        # If the client has gone instead, the command must not take its input for complete.
        if self._end.input_is_complete:
            pipe.close()

    async def _run_in_terminal(self, command: ExecCommand, terminal: Terminal) -> int:
        async with in_terminal(command, terminal) as pty, asyncio.TaskGroup() as group:
            # The window may have been resized during the start.
            pty.resize(self._terminal or terminal)
            self._pty = pty
            feeding = group.create_task(self._feed_terminal(pty))
            try:
                while data := await pty.read():
                    await self._end.write(STDOUT, data)
                if errors := pty.process.stderr:  # runc's own
                    await self._pass_on(errors, STDERR)
                return await exit_code(pty.process)
            finally:
                self._pty = None
                feeding.cancel()

    async def _feed_terminal(self, pty: Pty) -> None:
        while frame := await self._end.read():
            await pty.write(frame[1])
        # A terminal has no lasting end of input: each press of the key ends one read.
        while self._end.input_is_complete:
            await pty.write(_END_OF_FILE_KEY)
            await asyncio.sleep(1)


def _copier(attempt: Attempt, copy: Copy) -> ExecCommand:
    if attempt.record.handle is None:
        raise SetupError("the task is not running")
    access = attempt.driver.file_access(attempt.plan, attempt.record.handle)
    code = "import sys; sys.path.append(sys.argv[1]); import opentwine.host.copier as c; c.main()"
    python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, str(Path(__file__).parents[2])]
    return ExecCommand([*python, copy.model_dump_json(), json.dumps(access)], monitor_environment())
