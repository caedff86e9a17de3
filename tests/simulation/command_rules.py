"""The invariants of `planning/jobs`, judged by the processes that really start on the hosts."""

from collections import Counter
from contextlib import contextmanager

from opentwine.planning import jobs
from opentwine.schemas.units import share_of

# The commands after which a batch task that has finished may run again.
RUN_AGAIN = (jobs.apply, jobs.revert, jobs.restart, jobs.run_on_schedule)


def release_of(spec):
    return spec.files["release"].text if "release" in spec.files else spec.env.get("RELEASE")


class CommandRules:
    def __init__(self, world):
        self.world = world
        # For each job: a release that may not spread, and how many tasks may have it.
        self._limits = {}
        self._finished, self._starts = {}, Counter()

    @contextmanager
    def watch(self, name, command):
        state = self.world.jobs[name].state
        paused, count, goal = state.job.paused, state.job.count, state.job.goal
        yield
        assert state.job.paused or not paused or command is jobs.resume, "the pause was lifted"
        assert state.job.count == count or command in (jobs.apply, jobs.revert, jobs.scale)
        assert state.job.goal == "run" or goal != "run" or command in (jobs.stop, jobs.delete)
        if command in RUN_AGAIN:
            self._finished.pop(name, None)
        if command in (jobs.apply, jobs.revert, jobs.promote):
            self._limits.pop(name, None)
        if command is jobs.apply and not state.rollout.promoted:
            self._limits[name] = (release_of(state.spec), 0)

    def check(self):
        for name, job in self.world.jobs.items():
            if job.state.spec.type == "batch":
                self._check_batch(name, job.state)
            else:
                self._check_spread(name, job.state)

    def _check_batch(self, name, state):
        starts = Counter(index for job, index, _ in self.world.starts if job == name)
        finished = self._finished.setdefault(name, {})
        for index, before in finished.items():
            assert starts[index] == before or state.spec.gang, f"{name}/{index} ran again unasked"
        for task in state.regular():
            if task.outcome and task.generation >= state.job.restart_before:
                finished.setdefault(task.index, starts[task.index])

    def _check_spread(self, name, state):
        rollout, release = state.rollout, release_of(state.spec)
        tasks = [task for task in state.tasks.values() if task.role in ("regular", "spare")]
        # A task that has its replacement started first counts once.
        doubled = {op.surge_index for op in state.pending() if op.cause != "rollout"}
        tasks = [task for task in tasks if task.index not in doubled]
        having = sum(release_of(state.spec_of(task)) == release for task in tasks)
        fallback = state.revisions.get(rollout.fallback_revision)
        # With nothing to fall back on, a new task has no other release to run.
        if (
            not fallback
            or fallback.spec.entitlement != state.job.entitlement
            or release_of(fallback.spec) == release
        ):
            self._limits.pop(name, None)
            return
        limited, most = self._limits.get(name, (None, 0))
        if state.rollout_failed and limited != release:
            moving = sum(op.state == "stopping" for op in state.operations.values())
            self._limits[name] = (release, having + moving)
        elif limited == release:
            canary = share_of(state.spec.update.canary, state.job.count) * (not rollout.promoted)
            self._limits[name] = (release, most := max(most, canary))
            assert having <= most, f"{name} has spread to {having} tasks, of {most} at most"
