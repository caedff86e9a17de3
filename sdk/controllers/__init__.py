"""The built-in controllers. Each reads its service's state, then decides in a pure function."""

from collections.abc import Sequence

from ...schemas.job import JobSpec
from ...schemas.taskcontrol import Task
from ..access import TaskAccess
from ..controller import Controller
from .etcd import Etcd
from .patroni import Patroni
from .probe import Probe
from .shards import ServedShards, Shards
from .wire import DirectHttp, Wire
from .zookeeper import ZooKeeper

__all__ = ["Etcd", "Patroni", "Probe", "ServedShards", "Shards", "ZooKeeper", "builtin_controller"]


def builtin_controller(
    spec: JobSpec, agents: TaskAccess, wire: Wire | None = None, tasks: Sequence[Task] = ()
) -> Controller:
    """`wire` has the credentials for `tasks`, if the job's controller has any."""
    settings = spec.controller
    if settings is None or settings.builtin is None:
        raise ValueError(f"job {spec.name} has no built-in controller")
    if wire and wire.has_credentials:
        agents = DirectHttp(wire, tasks, agents)
    match settings.builtin:
        case "etcd":
            return Etcd(settings.port, wire)
        case "zookeeper":
            return ZooKeeper(settings.port, settings.reconfig, agents, wire)
        case "patroni":
            return Patroni(settings.port, settings.max_lag or 0, wire)
        case "probe":
            return Probe(settings, agents)
        case "shards":
            caps = settings.max_down, settings.max_down_per_shard or 1
            if settings.http and settings.port:
                return ServedShards(agents, settings.port, settings.http, *caps)
            return Shards(settings.shards, *caps)
