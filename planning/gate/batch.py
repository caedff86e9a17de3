"""Tasks that run to completion. They are not restarted or moved, but stopped and queued again."""

from ..records import Attempt, Task
from .fit import why_unfit
from .lifecycle import vacate
from .state import JobState

_LONGEST_BACKOFF = 60.0


def record_exit(state: JobState, task: Task, attempt: Attempt) -> None:
    # Once one member of a gang has failed, the others' exits use up no further retry.
    gang_has_failed = state.spec.gang and any(
        not other.serving and other.outcome != "succeeded"
        for other in state.regular()
        if other is not task
    )
    vacate(state, task, keep_volume=True)
    if attempt.exit_code == 0:
        task.outcome = "succeeded"
        return
    if gang_has_failed:
        return
    failures = task.failures + 1
    exhausted = failures > state.spec.retries
    how = attempt.reason or f"exited with code {attempt.exit_code}"
    then = "no retry is left" if exhausted else f"retry {failures} of {state.spec.retries} follows"
    state.note("task.failed", f"task {task.index} failed on {attempt.host} ({how}); {then}")
    for member in state.regular() if state.spec.gang else [task]:
        member.failures = failures
        member.not_before = state.now + min(_LONGEST_BACKOFF, 2 ** min(failures - 1, 10))
        if exhausted and not member.outcome:
            member.outcome = "failed"


def requeue(state: JobState, task: Task) -> None:
    """After a stop that was not the task's fault, which therefore uses up no retry."""
    host = state.host_of(task)
    drain = host.active_drain if host else None
    must_leave = bool(host and (host.lost or (drain and drain.evicts) or why_unfit(state, task)))
    loses_volume = task.discards_volume or (must_leave and state.may_move(task))
    vacate(state, task, keep_volume=not loses_volume)
    task.request = None


def gang_is_broken(state: JobState) -> bool:
    return state.spec.gang and any(
        not task.serving and task.outcome != "succeeded" for task in state.regular()
    )


def reopen_finished(state: JobState) -> None:
    """Finished tasks run again when the job is run again, or when their gang has to."""
    gang_restarts = state.spec.gang and any(
        not task.serving and not task.outcome for task in state.regular()
    )
    for task in state.regular():
        if task.generation < state.job.restart_before and not state.is_live(task):
            if task.outcome:
                task.not_before = 0  # A new run does not wait out the last run's backoff.
            task.outcome, task.failures, task.has_run = None, 0, False
        elif gang_restarts and task.outcome == "succeeded":
            task.outcome = None
