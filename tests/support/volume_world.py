"""A `World` whose volumes have contents, and whose hosts run the actions of moves and restores."""

from opentwine.planning.gate import volume_work
from opentwine.planning.volumes import actions
from opentwine.schemas.messages.volumes import Offer, WorkReply
from support.world import World

GRACE = 20
_FIRST_ACTION = {
    ("move", "copying"): "offer",
    ("move", "finishing"): "offer",
    ("restore", "copying"): "restore",
    ("restore", "finishing"): "carry_over",
}


class VolumeWorld(World):
    """Each running task appends one entry a second to its volume, and `written` has them all."""

    def __init__(self, **options):
        super().__init__(**options)
        self.data, self.written = {}, {}
        # Hosts whose disks are full.
        self.full = set()

    def live(self, machine):
        super().live(machine)
        for slot, process in machine.running():
            if process.volume_id:
                self.data.setdefault((machine.view.name, process.volume_id), []).append(self.now)
                self.written.setdefault(slot, []).append(self.now)

    def step(self):
        idle = super().step()
        for job in self.jobs.values():
            for work in job.state.open_work():
                self._act(job.state, work)
            idle &= not job.state.open_work() and not job.state.cleanups
        running = [slot for m in self.machines.values() for slot, _ in m.running()]
        assert len(running) == len(set(running)), f"a task runs twice: {running}"
        return idle

    def _act(self, state, work):
        if work.phase == "keeping" and self.now > work.phase_at + GRACE:
            volume_work.delete_old_copy(state, work)
        action = _FIRST_ACTION.get((work.kind, work.phase))
        if not action or actions.time_to_next_action(state, work) != 0:
            return
        call = actions.begin_action(state, work, action)
        if not self.machines[call.host].reachable:
            actions.note_silence(state, work, call.host, "is not answering")
        else:
            actions.note_reply(state, work, call.host, self._reply(work, call))

    def _reply(self, work, call):
        if call.action == "offer":
            return WorkReply(state="done", offer=Offer(port=1, certificate="", at=self.now))
        self.machines[call.host].volumes.add(work.id)
        if call.host in self.full:
            return WorkReply(state="failed", detail="the disk is full")
        if call.action == "pull":
            if not self.machines[work.host].reachable:
                return WorkReply(state="failed", detail="cannot reach the source")
            self.data[call.host, work.id] = list(self.data.get((work.host, work.volume_id), []))
        elif call.action == "restore":
            self.data[call.host, work.id] = [work.snapshot]
        return WorkReply(state="done")

    def contents(self, index, job="job"):
        """Of the copy that the task has now, which must not have been deleted."""
        state = self.jobs[job].state
        placement = state.placement_of(state.tasks[index])
        assert placement.volume_id in self.machines[placement.host].volumes
        return self.data[placement.host, placement.volume_id]

    def copies(self):
        return sum(len(machine.volumes) for machine in self.machines.values())
