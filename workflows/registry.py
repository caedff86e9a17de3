"""Every workflow, by the queue that it runs on."""

from .callers import CallerInterceptor
from .elastic_handoff import ElasticHandoff, OfferHosts
from .global_rollout import GlobalRollout
from .host_profile_switch import HostProfileSwitch, ProfileRollout
from .host_swap import HostSwap
from .job_control import JobControl
from .job_rollout import JobRollout
from .maintenance import MaintainHost, Maintenance
from .procedure import Procedure
from .release_0_1 import EarlierRuns
from .scheduled import Autoscale, CronRun, Rebalance
from .shard_migration import ShardMigration
from .volumes import BackupSchedule, VolumeBackup, VolumeMove, VolumeRestore

PROCEDURES: list[type[Procedure]] = [
    JobRollout,
    GlobalRollout,
    Maintenance,
    MaintainHost,
    ProfileRollout,
    HostProfileSwitch,
    OfferHosts,
    ElasticHandoff,
    HostSwap,
    ShardMigration,
    VolumeMove,
    VolumeRestore,
    VolumeBackup,
    BackupSchedule,
]
# The workflow that an entry of each kind in the outbox starts or signals.
BY_KIND = {procedure.kind: procedure for procedure in PROCEDURES}

SHARD_WORKFLOWS: list[type] = [JobControl]
MAIN_WORKFLOWS: list[type] = [*PROCEDURES, Autoscale, Rebalance, CronRun]
INTERCEPTORS = [CallerInterceptor(), EarlierRuns()]
