"""What a host's operator decides about containers."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ContainerSettings:
    # Registry logins, as `skopeo login --authfile` and `docker login` write them.
    auth_file: Path | None = None
    # `HOST` or `HOST:PORT` of registries that may be reached without TLS, besides loopback.
    insecure_registries: tuple[str, ...] = ()
    # Where `oci:` and `docker-archive:` images may lie.
    image_folders: tuple[Path, ...] = ()
    # Local images may lie anywhere, and GPUs need not exist.
    dev: bool = False
    # The agent's folder, its token and the like. No host mount shows them.
    protected: tuple[Path, ...] = ()
    # Bytes that images must leave free. Default: 5% of the disk, and at most 2 GiB.
    keep_free: int | None = None
    # An unused image is removed after this many seconds, or sooner if the disk is filling up.
    max_image_age: float = 7 * 86400.0
    # No image is removed this soon after a fetch or a use: a rollout may be about to start it.
    min_image_age: float = 1800.0
