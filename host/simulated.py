"""A host that starts no process. Set `SIMULATE` to `crash` or `unhealthy` to make a task fail."""

import hashlib
from typing import Any

from .. import __version__
from ..schemas.features import FEATURES, IMAGE_LOOKUP
from ..schemas.inventory import HostFacts
from ..schemas.messages.agent_api import PROTOCOL, AttemptName, AttemptReport, Enrolment, Launch
from ..schemas.messages.host_steps import (
    ActionOutcome,
    ApplyProfile,
    Attempts,
    FetchedImage,
    FetchImage,
    Leftover,
    ProfileOutcome,
    RunAction,
    StepDone,
    StopAttempts,
    TearDown,
    TornDown,
)
from ..schemas.messages.volumes import Offer, WorkCall, WorkReply
from .heartbeat import Session, next_serial
from .link import ServerLink


def _simulated_report(launch: Launch) -> dict[str, Any]:
    failure = launch.spec.env.get("SIMULATE")
    crash = {"exit_code": 1, "reason": "It exited with code 1 (simulated)."}
    if failure == "unhealthy":
        return {"state": "running", "reason": "Its health check fails (simulated)."}
    if launch.spec.type == "batch":
        return {"state": "exited", **(crash if failure == "crash" else {"exit_code": 0})}
    if failure == "crash":
        return {"state": "backoff", "restarts": 1, **crash}
    return {"state": "running", "healthy": True}


def _loaded(launch: Launch) -> dict[str, Any]:
    return {"received": launch.files_version, "loaded": launch.files_version}


class SimulatedTasks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._slots: dict[tuple[str, int], AttemptReport] = {}
        self._floors: dict[tuple[str, int], int] = {}

    def reports(self) -> list[AttemptReport]:
        return list(self._slots.values())

    def newest_command(self) -> AttemptName | None:
        return max(self._slots.values(), key=lambda report: report.generation, default=None)

    def launch_of(self, attempt: AttemptName) -> Launch | None:
        return None  # Specs are not kept, because thousands of hosts share one process.

    def _report(self, job: str, index: int, generation: int, **fields: Any) -> AttemptReport:
        last = self._slots.get((job, index))
        serial = next_serial(last.serial if last else 0)
        report = AttemptReport(job=job, index=index, generation=generation, serial=serial, **fields)
        if last is None or last.generation <= generation:
            self._slots[job, index] = report
        self._session.publish(report)
        return report

    def _end_up_to(self, job: str, index: int, generation: int) -> None:
        self._floors[job, index] = max(generation, self._floors.get((job, index), -1))
        last = self._slots.get((job, index))
        if last and last.generation <= generation and last.state != "exited":
            self._report(job, index, last.generation, state="exited", exit_code=0)

    async def make_root_filesystem(self, request: Attempts) -> StepDone:
        return StepDone()

    async def start(self, request: Attempts) -> StepDone:
        for launch in await self._session.launches(request):
            slot, generation = (launch.job, launch.index), launch.generation
            if slot in self._slots and self._slots[slot].generation == generation:
                continue
            if generation <= self._floors.get(slot, -1):
                self._report(*slot, generation, state="exited")
                continue
            self._end_up_to(*slot, generation - 1)
            self._report(*slot, generation, **_simulated_report(launch) | _loaded(launch))
        return StepDone()

    async def reload(self, request: Attempts) -> StepDone:
        for launch in await self._session.launches(request):
            last = self._slots.get((launch.job, launch.index))
            if last and last.generation == launch.generation:
                fields = last.model_dump(exclude={"job", "index", "generation", "serial"})
                self._report(last.job, last.index, last.generation, **fields | _loaded(launch))
        return StepDone()

    async def stop(self, request: StopAttempts) -> StepDone:
        for one in request.attempts:
            self._end_up_to(request.job, one.index, one.generation)
            last = self._slots.get((request.job, one.index))
            if last and last.generation == one.generation:
                self._session.publish(last)
            else:
                self._report(request.job, one.index, one.generation, state="exited")
        return StepDone()

    async def discard(self, leftovers: list[Leftover]) -> None:
        for leftover in leftovers:
            slot = (leftover.job, leftover.index)
            self._end_up_to(*slot, leftover.generation)
            if slot in self._slots and self._slots[slot].generation <= leftover.generation:
                del self._slots[slot]

    async def tear_down(self, request: TearDown) -> TornDown:
        await self.discard(request.leftovers)
        return TornDown(gone=request.leftovers)


class SimulatedHost:
    def __init__(self, facts: HostFacts, link: ServerLink) -> None:
        enrolment = Enrolment(
            protocol=PROTOCOL,
            version=__version__,
            agent_id=f"simulated-{facts.name}",
            facts=facts.model_copy(
                update={"kind": "simulated", "address": facts.address or "127.0.0.1"}
            ),
            drivers=["process", "container"],
            features=[each for each in FEATURES if each != IMAGE_LOOKUP],
        )
        # Simulated tasks exist only in memory, so each new host object counts as a reboot.
        self.session = Session(link, enrolment, boot_id=str(next_serial(0)))
        self.tasks = SimulatedTasks(self.session)

    async def fetch_image(self, request: FetchImage) -> FetchedImage:
        def digest(image: str, known: str | None) -> str:
            return known or f"sha256:{hashlib.sha256(image.encode()).hexdigest()}"

        others = {image: digest(image, known) for image, known in request.others.items()}
        return FetchedImage(digest=digest(request.image, request.digest), others=others)

    async def apply_profile(self, request: ApplyProfile) -> ProfileOutcome:
        return ProfileOutcome(state="verified", private=True)

    async def run_action(self, request: RunAction) -> ActionOutcome:
        return ActionOutcome(state="succeeded", detail="simulated")

    async def work_on_volume(self, call: WorkCall) -> WorkReply:
        """A simulated volume is empty, so a move has nothing to copy."""
        if call.action not in ("offer", "pull"):
            return WorkReply(state="failed", detail="the host is simulated, so it has no data")
        return WorkReply(state="done", offer=Offer(port=1, certificate="", at=0))
