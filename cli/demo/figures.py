"""What the demo measured, and whether that is good enough."""

from dataclasses import asdict, dataclass
from typing import Any

from ..output import plural


@dataclass(frozen=True)
class Figures:
    members: int
    # Task indexes. The leader is the one from before the rollout.
    leader: int
    restart_order: list[int]
    # The number of Raft terms that passed. This may overcount changes but never misses one.
    leader_changes: int
    acknowledged_writes: int
    retried_writes: int
    failed_writes: int
    lost_writes: int
    slowest_write_seconds: float
    rollout_seconds: float

    @property
    def leader_last(self) -> bool:
        return self.restart_order[-1:] == [self.leader]

    def faults(self) -> list[str]:
        checks = {
            "not every member was restarted": len(self.restart_order) != self.members,
            "the leader was not last": not self.leader_last,
            f"leadership changed {self.leader_changes} times": self.leader_changes > 1,
            "no write was acknowledged": self.acknowledged_writes == 0,
            f"etcd lost {plural(self.lost_writes, 'acknowledged write')}": self.lost_writes > 0,
        }
        return [fault for fault, found in checks.items() if found]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"leader_last": self.leader_last, "faults": self.faults()}

    def as_fields(self) -> dict[str, str]:
        order = (f"{i} (the leader)" if i == self.leader else str(i) for i in self.restart_order)
        return {
            "Restart order": ", ".join(order),
            "Leader changes": str(self.leader_changes),
            "Acknowledged writes": f"{self.acknowledged_writes:,} "
            f"({self.retried_writes:,} after a retry on another member, "
            f"the slowest in {self.slowest_write_seconds:.2f}s)",
            "Failed writes": f"{self.failed_writes:,}",
            "Acknowledged writes lost": f"{self.lost_writes:,} (each read back from every member)",
        }
