"""Every workflow, by the queue that it runs on."""

from .job_control import JobControl
from .job_rollout import JobRollout
from .maintenance import Maintenance

SHARD_WORKFLOWS: list[type] = [JobControl]
MAIN_WORKFLOWS: list[type] = [JobRollout, Maintenance]

# The workflow that a wake of each kind starts or signals, besides `job` and `rollout`. Its id is
# `KIND/KEY`, and its one argument the key.
WOKEN_BY_KIND: dict[str, str] = {"maintenance": "Maintenance"}
