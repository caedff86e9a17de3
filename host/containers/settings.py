"""The container settings that a host's operator chooses."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ContainerSettings:
    # Registry logins, as `skopeo login --authfile` and `docker login` write them.
    auth_file: Path | None = None
    # `HOST` or `HOST:PORT` of registries that may be reached without TLS, besides loopback.
    insecure_registries: tuple[str, ...] = ()
    # The folders from which `oci:` and `docker-archive:` images may be read.
    image_folders: tuple[Path, ...] = ()
    # On a dev host, local images may be in any folder, and GPUs need not exist.
    dev: bool = False
    # Paths that are hidden in host mounts, such as the agent's folder and its token.
    protected: tuple[Path, ...] = ()
    # Bytes that images must leave free. Default: 5% of the disk, and at most 2 GiB.
    keep_free: int | None = None
    # An unused image is removed after this many seconds, or sooner if the disk is filling up.
    max_image_age: float = 7 * 86400.0
    # An image is kept at least this long after a fetch or a use, as a rollout may be about to start
    # it.
    min_image_age: float = 1800.0
