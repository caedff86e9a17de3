"""Changing a task's files while it runs, and stopping a task only once its clients have done so.

A task's reloadable files are made from its revision and from what their templates refer to. Its
host is told to reload whenever the task has other files than those. So a change of references needs
no operation, and reaches every task at once. A change of revision is an operation of the kind
`reload`, which is approved and judged like a restart.
"""

from ...schemas.messages.agent_api import SPEC_KEY
from ..diff import name_some
from ..records import Operation, Task
from .inputs import Inputs
from .state import JobState, name_tasks

# The longest that a task's stop waits for the jobs that list it.
CLIENT_TIMEOUT = 30.0
_SHORTEST_POLL = 0.25


def has_loaded(state: JobState, task: Task) -> bool:
    """Whether the task uses the files of its revision."""
    attempt, revision = state.attempts.get(task.index), state.revisions[task.revision]
    if attempt is None or not revision.reloads:
        return True
    return attempt.loaded.get(SPEC_KEY) == str(revision.task_version)


def has_refused(state: JobState, task: Task) -> bool:
    """Whether the files of its revision failed to load. An error from earlier files says nothing:
    the reload is still on its way, and must go on counting against the budget.
    """
    attempt, version = state.attempts.get(task.index), state.revisions[task.revision].task_version
    return bool(attempt and attempt.reload_error and attempt.received.get(SPEC_KEY) == str(version))


def needs_reload(state: JobState, task: Task, inputs: Inputs) -> bool:
    """Whether the task's host has yet to be given the newest files."""
    if not task.serving or not state.revisions[task.revision].reloads:
        return False
    attempt = state.attempts.get(task.index)
    if attempt is None or not (attempt.received or attempt.state == "running"):
        return False
    return inputs.files_version(task.revision) not in (None, attempt.received)


def unfinished(state: JobState) -> list[int]:
    """The tasks that do not use the newest files yet."""
    inputs = Inputs(state)
    return [
        index
        for index, attempt in state.attempts.items()
        if attempt.received != attempt.loaded
        or attempt.reload_error
        or needs_reload(state, state.tasks[index], inputs)
    ]


def begin_reload(state: JobState, task: Task, op: Operation) -> None:
    task.revision, task.reloaded, task.sent_at = op.revision, state.next_generation(), 0
    op.state = "starting"


def why_not_loaded(state: JobState, task: Task) -> str:
    if error := state.attempts[task.index].reload_error:
        return f"cannot reload: {error}"
    return "waits for it to reload"


def describe_failures(state: JobState) -> str:
    failing = [index for index, each in sorted(state.attempts.items()) if each.reload_error]
    failing = [index for index in failing if state.tasks[index].serving]
    if not failing:
        return ""
    return f"{name_tasks(failing, most=3)}: {why_not_loaded(state, state.tasks[failing[0]])}"


def wait_for_clients(state: JobState, task: Task, op: Operation) -> None:
    """Call it before the task leaves discovery. It keeps running until `release_stops`."""
    if state.clients and not op.forced and state.is_healthy(task) and task.index in state.attempts:
        task.unlisted_at = state.now
        state.check_within(_SHORTEST_POLL)


def release_stops(state: JobState) -> None:
    """Lets the hosts stop those tasks that no client lists any more, or that cannot wait."""
    late = []
    for task in state.tasks.values():
        if task.unlisted_at is None:
            continue
        host, waited = state.host_of(task), state.now - task.unlisted_at
        stop_takes = state.spec_of(task).longest_stop
        deadlines = [drain.deadline for drain in state.drains_of(host) if drain.deadline]
        left = min(
            [CLIENT_TIMEOUT - waited]
            + [deadline - stop_takes - state.now for deadline in deadlines]
        )
        if host and not host.lost and any(state.clients.values()):
            if left > 0:
                state.check_within(min(left, max(_SHORTEST_POLL, waited / 4)))
                continue
            late.append(task.index)
        task.unlisted_at = None
    if late:
        cause = f"stopped waiting for {_lagging(state)} to reload without {name_tasks(late)}"
        state.note("task.clients_late", cause)


def why_held(state: JobState, task: Task) -> str:
    if task.unlisted_at is None:
        return ""
    return f"is out of discovery, and waits for {_lagging(state)} to reload before it stops"


def _lagging(state: JobState) -> str:
    lagging = [job for job, tasks in state.clients.items() if tasks] or list(state.clients)
    return f"job{'s' * (len(lagging) > 1)} {name_some(lagging, most=3)}"
