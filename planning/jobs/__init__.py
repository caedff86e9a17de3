"""The commands on a job, as one state machine. These hold for every order of commands:

1. A revision spreads beyond its canary only by `promote`. One that has failed or was aborted
   spreads only by a new apply, or by a revert that names it.
2. Only `resume` lifts a pause.
3. A batch task runs only when its job is first applied or really changed, on its schedule, as a
   retry, or by `restart`.
4. No command turns a job that serves into one that does not, unless that is what it asks for.
5. Every new revision passes the same admission check.
6. An applied revision changes no task before the jobs in its `after` are ready.

A command takes the job's state and returns a `Decision`, or raises a `Refusal`. It only records
what is wanted: the gate then starts and stops the tasks.
"""

from .commands import (
    FOR_DELETED_JOBS,
    abort,
    abort_queued,
    approve,
    autoscale,
    delete,
    pause,
    promote,
    rebalance,
    replace,
    restart,
    resume,
    run_on_schedule,
    scale,
    start,
    stop,
)
from .model import Context, Decision, Entitlement, Past, Prerequisite
from .order import begin_queued
from .releases import apply, renew_secrets, revert, revert_automatically

__all__ = [
    "FOR_DELETED_JOBS",
    "Context",
    "Decision",
    "Entitlement",
    "Past",
    "Prerequisite",
    "abort",
    "abort_queued",
    "apply",
    "approve",
    "autoscale",
    "begin_queued",
    "delete",
    "pause",
    "promote",
    "rebalance",
    "renew_secrets",
    "replace",
    "restart",
    "resume",
    "revert",
    "revert_automatically",
    "run_on_schedule",
    "scale",
    "start",
    "stop",
]
