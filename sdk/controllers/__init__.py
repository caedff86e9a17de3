"""The built-in controllers. Each reads its service's state, then decides in a pure function."""

from ...schemas.job import JobSpec
from ..access import TaskAccess
from ..controller import Controller
from .etcd import Etcd
from .probe import Probe
from .shards import ServedShards, Shards
from .zookeeper import ZooKeeper

__all__ = ["Etcd", "Probe", "ServedShards", "Shards", "ZooKeeper", "builtin_controller"]


def builtin_controller(spec: JobSpec, agents: TaskAccess) -> Controller:
    settings = spec.controller
    if settings is None or settings.builtin is None:
        raise ValueError(f"job {spec.name} has no built-in controller")
    match settings.builtin:
        case "etcd":
            return Etcd(settings.port)
        case "zookeeper":
            return ZooKeeper(settings.port, settings.reconfig, agents)
        case "probe":
            return Probe(settings, agents)
        case "shards":
            caps = settings.max_down, settings.max_down_per_shard or 1
            if settings.http and settings.port:
                return ServedShards(agents, settings.port, settings.http, *caps)
            return Shards(settings.shards, *caps)
