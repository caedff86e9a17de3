"""Renders Jinja templates in a sandbox, with limits on time, memory and output size."""

import asyncio
import contextlib
import json
import signal
import sys
from pathlib import Path
from typing import Any

from .environment import without_settings
from .errors import SetupError

MAX_BYTES = 4 * 1024**2
CPU_SECONDS = 2
_IDLE_SECONDS = 30
_RENDERER = Path(__file__).with_name("template_renderer.py")


class Templates:
    """Starts a renderer process on demand, and stops it when it has been idle for a while."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._renderer: asyncio.subprocess.Process | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def render(self, name: str, text: str, context: dict[str, Any]) -> str:
        async with self._lock:
            if self._idle:
                self._idle.cancel()
            try:
                answer = await self._ask([text, context, MAX_BYTES, CPU_SECONDS])
            except BaseException:
                self._stop_renderer()
                raise
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._stop_renderer)
        if "error" in answer:
            raise SetupError(f"the template {name!r} cannot be rendered: {answer['error']}")
        return answer["text"]

    async def _ask(self, request: list[Any]) -> dict[str, str]:
        if self._renderer is None or self._renderer.returncode is not None:
            self._renderer = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", _RENDERER),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=without_settings(),
                limit=8 * MAX_BYTES,
            )
        renderer = self._renderer
        assert renderer.stdin and renderer.stdout
        renderer.stdin.write(json.dumps(request).encode() + b"\n")
        if line := await renderer.stdout.readline():
            return dict(json.loads(line))
        if await renderer.wait() == -signal.SIGXCPU:
            return {"error": f"it takes more than {CPU_SECONDS} s of CPU time"}
        return {"error": f"the renderer ended with code {renderer.returncode}"}

    async def aclose(self) -> None:
        if renderer := self._renderer:
            self._stop_renderer()
            await renderer.communicate()

    def _stop_renderer(self) -> None:
        if self._renderer:
            with contextlib.suppress(ProcessLookupError):
                self._renderer.kill()
            self._renderer = None
