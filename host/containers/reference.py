"""Parses a job's `image`, and checks that this host may read it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...schemas.addresses import is_loopback
from ..errors import SetupError
from .settings import ContainerSettings

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9][a-z0-9._-]*"
_NAME = re.compile(rf"(?P<name>(?:{_HOST}/)?{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]*))?", re.A)


class ImageError(SetupError):
    """A fetch failed, and a retry may succeed."""


class BadImage(ImageError):
    """A fetch failed, and a retry would fail too."""


@dataclass(frozen=True)
class Reference:
    transport: Literal["docker", "oci", "docker-archive"]
    # The repository's name, or the real path of a local image.
    location: str
    tag: str = ""
    digest: str | None = None
    plain_http: bool = False

    def __str__(self) -> str:
        """Returns the reference in skopeo's syntax."""
        separator = "://" if self.transport == "docker" else ":"
        return f"{self.transport}{separator}{self.location}{self.tag and ':'}{self.tag}"


def parse_reference(image: str, settings: ContainerSettings) -> Reference:
    name, at, digest = image.rpartition("@")
    if not at or "/" in digest:
        name, digest = image, ""
    elif not DIGEST.fullmatch(digest):
        raise BadImage("its digest is not sha256: and 64 hexadecimal digits")

    transport, _, rest = name.partition(":")
    if transport in ("oci", "docker-archive"):
        path, _, tag = rest.partition(":")
        location = _allowed_path(path, settings)
        return Reference(
            "oci" if transport == "oci" else "docker-archive", location, tag, digest or None
        )

    match = _NAME.fullmatch(name.removeprefix("docker://"))
    if not match:
        raise BadImage(
            "that is not an image's name: write REGISTRY/NAME:TAG in lower case, oci:PATH:TAG "
            "or docker-archive:PATH"
        )
    registry, slash, _ = match["name"].partition("/")
    is_local = is_loopback(re.sub(r":[0-9]+$", "", registry))
    plain_http = bool(slash) and (registry in settings.insecure_registries or is_local)
    return Reference("docker", match["name"], match["tag"] or "", digest or None, plain_http)


def _allowed_path(path: str, settings: ContainerSettings) -> str:
    if not os.path.isabs(path):
        raise BadImage("the path of a local image must be absolute: it is read on each host")
    real = Path(os.path.realpath(path))
    allowed = any(real.is_relative_to(folder.resolve()) for folder in settings.image_folders)
    # skopeo cuts a path at a colon, so it would read a different path from the one checked here.
    if not (allowed or settings.dev) or ":" in str(real):
        raise BadImage("it is outside the folders in which this host's operator allows images")
    return str(real)
