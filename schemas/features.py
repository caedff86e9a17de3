"""What a job may use that not every host can do.

An agent reports its features when it enrols, and a task runs only where its features are reported.
To add one, add a row to `FEATURES`. If it also needs something on the host, have
`host/features.py` check for that.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .references import references
from .reloading import reloadable_files

if TYPE_CHECKING:
    from .task import TaskSpec

PRIVATE_NETWORK = "private-network"
PART_IMAGES = "part-images"
IMAGE_LOOKUP = "image-lookup"
STREAMS = "streams"
USAGE_HISTORY = "usage-history"
VOLUME_COPY = "volume-copy"
VOLUME_BACKUP = "volume-backup"


@dataclass(frozen=True)
class Feature:
    is_used_by: Callable[["TaskSpec"], object]
    # What a host must have, for the message of a task that waits for one.
    needs: str = "a newer agent"


FEATURES: dict[str, Feature] = {
    PRIVATE_NETWORK: Feature(
        lambda spec: spec.network == "private",
        "a current agent that runs as root, with nftables and the CNI plugins; "
        "`tw agent --check` says what is missing",
    ),
    "https-checks": Feature(lambda spec: any(c.https or c.headers for c in spec.checks.values())),
    # No job needs it. The server asks only such agents which image a tag points at.
    IMAGE_LOOKUP: Feature(lambda spec: False),
    "reload": Feature(lambda spec: reloadable_files(spec) or references(spec).watched_jobs),
    # No job needs these two either. The server sends their requests only to agents that have them.
    STREAMS: Feature(lambda spec: False),
    USAGE_HISTORY: Feature(lambda spec: False),
    VOLUME_COPY: Feature(lambda spec: spec.copies_on_move, "a current agent, and rsync"),
    VOLUME_BACKUP: Feature(lambda spec: spec.backups, "a current agent, and restic"),
    "liveness": Feature(lambda spec: spec.liveness),
    "parts": Feature(lambda spec: spec.init or spec.sidecars or spec.scratch),
    # A job with an image of its own is placed by its driver.
    PART_IMAGES: Feature(
        lambda spec: spec.images and not spec.image, "a current agent that can run containers"
    ),
    "container-options": Feature(
        lambda spec: spec.workdir or spec.hostname or spec.read_only or spec.capabilities
    ),
}


ALL_FEATURES = tuple(FEATURES)


def features_of(spec: "TaskSpec") -> frozenset[str]:
    return frozenset(name for name, feature in FEATURES.items() if feature.is_used_by(spec))


def describe_feature(name: str) -> str:
    return f"the feature {name} (it needs {FEATURES[name].needs})"


def missing_feature(wanted: Collection[str], offered: Collection[str]) -> str:
    """Describes one wanted feature that is not offered. Empty if there is none."""
    return next((describe_feature(name) for name in sorted(wanted) if name not in offered), "")
