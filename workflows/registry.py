"""Every workflow, by the queue that it runs on."""

from .elastic_handoff import ElasticHandoff
from .global_rollout import GlobalRollout
from .host_profile_switch import HostProfileSwitch
from .host_swap import HostSwap
from .job_control import JobControl
from .job_rollout import JobRollout
from .maintenance import Maintenance
from .scheduled import Autoscale, CronRun, Rebalance
from .shard_migration import ShardMigration

SHARD_WORKFLOWS: list[type] = [JobControl]
MAIN_WORKFLOWS: list[type] = [
    JobRollout,
    HostProfileSwitch,
    ElasticHandoff,
    Autoscale,
    Rebalance,
    HostSwap,
    CronRun,
    Maintenance,
    ShardMigration,
    GlobalRollout,
]

# The workflow that a wake of each kind starts or signals, besides `job` and `rollout`. Its id is
# `KIND/KEY`, and its one argument the key.
WOKEN_BY_KIND: dict[str, str] = {
    "profile": "HostProfileSwitch",
    "handoff": "ElasticHandoff",
    "swap": "HostSwap",
    "maintenance": "Maintenance",
    "shard-migration": "ShardMigration",
    "global-rollout": "GlobalRollout",
}
