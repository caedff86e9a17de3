"""The agent's side of a profile switch."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Literal

from ...schemas.messages.host_steps import ApplyProfile, ProfileOutcome
from ..errors import describe
from .boot import Boot, SimulatedBoot
from .data_disk import DataDisk, Device, NoDevice, SimulatedDevice
from .kernel import Kernel, NamespaceKernel, PrivateKernel
from .switch import Switch

# real: changes the machine.
# private: changes a copy under `root`, and simulates reboots and formats.
# namespace: like private, but really sets `net.*` in the agent's network namespace.
Mode = Literal["real", "private", "namespace"]

# After this long, `apply` returns `working` and the switch continues in the background.
_REPLY_SECONDS = 5.0


class ProfileManager:
    """Call `maintain` before any task starts, and then every few seconds."""

    def __init__(
        self,
        folder: Path,
        *,
        mode: Mode,
        volumes: Path,
        root: Path | None = None,
        data_device: Path | None = None,
        reboot_command: Sequence[str] = (),
        reboot_timeout: float = 900.0,
        memory: int | None = None,
        clear: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`root` contains proc/ and sys/. It defaults to `/` in real mode, else `folder/root`.

        `memory` is a private host's memory size. `clear` deletes earlier entitlements' data.
        """
        folder.mkdir(parents=True, exist_ok=True)
        self.private = mode != "real"
        self.root = root or (folder / "root" if self.private else Path("/"))
        disk: DataDisk
        if self.private:
            copy = NamespaceKernel if mode == "namespace" else PrivateKernel
            kernel: Kernel = copy(self.root, memory)
            boot: Boot = SimulatedBoot(self.root)
            disk = SimulatedDevice(self.root / "data-filesystem", volumes)
        else:
            kernel, boot = Kernel(self.root), Boot(self.root, reboot_command)
            disk = Device(data_device, volumes) if data_device else NoDevice(volumes)
        self._switch = Switch(folder / "state.json", kernel, boot, disk, reboot_timeout)
        self._clear = clear
        self._lock = asyncio.Lock()
        self._steps: dict[str, asyncio.Task[ProfileOutcome]] = {}

    async def apply(self, request: ApplyProfile) -> ProfileOutcome:
        key = request.model_dump_json()
        if key not in self._steps:
            self._steps[key] = asyncio.create_task(self._apply(request))
            self._steps[key].add_done_callback(lambda _: self._steps.pop(key))
        step = self._steps[key]
        await asyncio.wait([step], timeout=_REPLY_SECONDS)
        try:
            return step.result() if step.done() else self._outcome("working")
        except OSError as error:
            return self._outcome("working", f"cannot record the switch: {describe(error)}")

    async def maintain(self) -> str | None:
        """Resumes a switch after a reboot, and undoes drift. Returns any drift that remains."""
        async with self._lock:
            await self._advance()
            if not self._switch.state.settled:
                return None
            fault = await asyncio.to_thread(self._switch.undo_drift)
            return fault[:2000] if fault else None

    async def _apply(self, request: ApplyProfile) -> ProfileOutcome:
        async with self._lock:
            state = self._switch.state
            if state.request and request.generation < state.request.generation:
                newer = state.request.generation
                return self._outcome("failed", f"the host has had a newer request, number {newer}")
            if state.request is None or request.model_dump() != state.request.model_dump():
                await asyncio.to_thread(self._switch.begin, request)
            await self._advance()
            if not state.settled:
                return self._outcome("working", "waiting for the host to reboot")
            fault = state.failure or await asyncio.to_thread(self._switch.undo_drift)
            return self._outcome("failed", fault) if fault else self._outcome("verified")

    async def _advance(self) -> None:
        request = self._switch.state.request
        if not await asyncio.to_thread(self._switch.advance):
            return
        try:
            if request and request.clear and self._clear:
                await self._clear()
        except Exception as error:
            reason = f"cannot remove earlier entitlements' logs and images: {error}"
            await asyncio.to_thread(self._switch.fail, reason)
            await asyncio.to_thread(self._switch.advance)
        else:
            await asyncio.to_thread(self._switch.finish)

    def _outcome(
        self, state: Literal["verified", "working", "failed"], detail: str = ""
    ) -> ProfileOutcome:
        return ProfileOutcome(state=state, detail=detail[:2000], private=self.private)
