"""The workflows that Temporal Schedules start, their activities, and what those exchange."""

from ..base import Message

AUTOSCALE, REBALANCE, CRON_RUN = "Autoscale", "Rebalance", "CronRun"

SCALE_JOBS = "scale_jobs"
FIND_TROUBLE = "find_trouble"
RELIEVE_TROUBLE = "relieve_trouble"
START_CRON_RUN = "start_cron_run"


class ScaledPage(Message):
    # The name to go on after. None: that was the last job.
    next: str | None = None


class Trouble(Message):
    # The hosts that a plan would take tasks from.
    hosts: list[str]
    # How long to wait before asking whether they still need it.
    confirm_after: float
