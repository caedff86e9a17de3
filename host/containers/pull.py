"""Reads one image from its source with skopeo, and unpacks it with umoci."""

import hashlib
import json
import os
import re
import signal
from pathlib import Path

from pydantic import Field, ValidationError

from ...schemas.base import Message
from .platforms import Platform, this_cpu
from .pull_errors import explain
from .reference import DIGEST, BadImage, ImageError, Reference
from .settings import ContainerSettings
from .tools import ToolError, run_tool

_LONGEST_PULL = 3600
_MAX_INDEX_DEPTH = 4
_IMAGE_CONFIG_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",  # Written by old versions of Docker.
)
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class ImageConfig(Message):
    """The image's defaults for running it."""

    user: str | None = Field(default=None, alias="User")
    env: list[str] | None = Field(default=None, alias="Env")
    entrypoint: list[str] | None = Field(default=None, alias="Entrypoint")
    cmd: list[str] | None = Field(default=None, alias="Cmd")
    workdir: str | None = Field(default=None, alias="WorkingDir")
    stop_signal: str | None = Field(default=None, alias="StopSignal")
    volumes: dict[str, object] | None = Field(default=None, alias="Volumes")

    @property
    def stop_signal_number(self) -> int | None:
        """Images write it as `SIGQUIT`, `QUIT`, `3` or `SIGRTMIN+3`. None if it is no signal."""
        text = (self.stop_signal or "").upper().removeprefix("SIG")
        numbers = {name.removeprefix("SIG"): n for name, n in signal.Signals.__members__.items()}
        parts = re.fullmatch(r"([A-Z0-9]{1,9})([+-][0-9]{1,2})?", text)
        if parts is None or not (parts[1].isdigit() or parts[1] in numbers):
            return None
        number = int(numbers.get(parts[1], parts[1])) + int(parts[2] or 0)
        return number if number in signal.valid_signals() else None


class _Configuration(Platform):
    config: ImageConfig | None = None


class _Descriptor(Message):
    media_type: str | None = Field(default=None, alias="mediaType")
    digest: str
    size: int = 0
    urls: list[str] | None = None
    platform: Platform | None = None

    @property
    def is_manifest(self) -> bool:
        """The image spec tells readers to ignore index entries of a type that they do not know."""
        return self.media_type in (None, *_MANIFEST_TYPES) and bool(DIGEST.fullmatch(self.digest))


class _Manifest(Message):
    """An image's manifest, or an index of several."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class Pull:
    """Downloads into the folder `scratch`, and unpacks the image into `scratch/rootfs`."""

    def __init__(self, reference: Reference, scratch: Path, settings: ContainerSettings) -> None:
        self._reference = reference
        self._scratch = scratch
        self._settings = settings
        self._source = str(reference)
        self._digest = ""
        self._cpu = this_cpu()
        self._other_platforms: list[str] = []

    async def resolve(self) -> str:
        """Returns the digest that the image's tag points to now."""
        return _digest_of(await self._inspect(str(self._reference)))

    async def measure(self, digest: str) -> int:
        """Chooses this host's platform, and returns the number of bytes to download."""
        manifest = await self._choose(digest, _MAX_INDEX_DEPTH)
        if manifest is None:
            offered = ", ".join(dict.fromkeys(self._other_platforms))[:300] or "none"
            raise BadImage(f"it has no variant for {self._cpu} (it has: {offered})")
        if manifest.config is None:
            raise BadImage("its manifest is neither OCI nor Docker's version 2: push it again")
        if (kind := manifest.config.media_type) not in (None, *_IMAGE_CONFIG_TYPES):
            raise BadImage(f"it is not a container image, but an artifact of type {kind}")
        layers = manifest.layers or []
        if any(part.urls for part in (manifest.config, *layers)):
            raise BadImage("it has foreign layers, which would have to be fetched from other URLs")
        return sum(max(layer.size, 0) for layer in layers)

    async def _choose(self, digest: str, depth: int) -> _Manifest | None:
        """Selects the first entry of an index that this host can run. Indexes can be nested."""
        manifest = await self._select(digest)
        if manifest.manifests is None:
            return manifest
        entries = [(e.platform or Platform(), e) for e in manifest.manifests if e.is_manifest]
        for platform, entry in sorted(entries, key=lambda pair: not self._cpu.surely_runs(pair[0])):
            if not self._cpu.can_run(platform):
                self._other_platforms.append(str(platform))
            elif depth and (chosen := await self._choose(entry.digest, depth - 1)):
                return chosen
        return None

    async def unpack(self) -> ImageConfig:
        # umoci reads only gzip reliably, so convert other layers. gzip layers are copied unchanged.
        packing = ["--dest-compress-format=gzip", "--dest-compress-level=1"]
        options = ["--quiet", "--remove-signatures", *packing, *self._access("src-")]
        await self._skopeo(
            "copy", *options, self._source, "oci:layout:image", timeout=_LONGEST_PULL
        )
        if self._reference.transport == "docker-archive":
            await self._select(self._digest)  # The file may have been replaced meanwhile.
        try:
            image = _Configuration.model_validate_json(
                await self._inspect("oci:layout", "--config")
            )
        except ValidationError:
            raise BadImage("its configuration is corrupt") from None
        if not self._cpu.can_run(image):
            raise BadImage(f"it is for {image}, not {self._cpu}")
        try:
            unpack = ["umoci", "raw", "unpack", "--image", "layout:image", "rootfs"]
            await run_tool(*unpack, cwd=self._scratch, timeout=_LONGEST_PULL, monitored=True)
        except ToolError as error:
            raise explain(error, BadImage(f"a layer is corrupt ({error})")) from None
        return image.config or ImageConfig()

    async def _select(self, digest: str) -> _Manifest:
        """Pins the source to `digest`, so that moving the tag no longer affects this pull."""
        self._digest = digest
        if self._reference.transport == "docker":
            self._source = f"docker://{self._reference.location}@{digest}"
        elif self._reference.transport == "oci":
            self._source = self._layout_of(digest)
        try:
            raw = await self._inspect(self._source)
        except BadImage as error:
            raise BadImage(f"digest {digest}: {error}") from None
        if _digest_of(raw) != digest:
            raise BadImage(f"its digest is {_digest_of(raw)}, not {digest}")
        try:
            return _Manifest.model_validate_json(raw)
        except ValidationError:
            raise BadImage("its manifest is corrupt") from None

    def _layout_of(self, digest: str) -> str:
        """skopeo cannot read an OCI layout by digest, so this creates a layout with one entry."""
        blobs = Path(self._reference.location, "blobs")
        blob = blobs / digest.replace(":", "/")
        if not blob.is_file():
            raise BadImage(f"there is no image with the digest {digest} in that layout")
        view = self._scratch / digest.removeprefix("sha256:")
        view.mkdir(exist_ok=True)
        (view / "blobs").unlink(missing_ok=True)
        (view / "blobs").symlink_to(blobs)
        entry = {"digest": digest, "size": blob.stat().st_size}
        (view / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
        return f"oci:{view.name}"

    async def _inspect(self, source: str, *options: str) -> bytes:
        if self._reference.transport != "docker" and not os.path.exists(self._reference.location):
            raise BadImage("there is no such image on this host")
        return await self._skopeo("inspect", "--raw", *options, *self._access(""), source)

    def _access(self, prefix: str) -> list[str]:
        logins = self._settings.auth_file
        return [
            f"--{prefix}tls-verify={not self._reference.plain_http}",
            f"--{prefix}authfile={logins.resolve()}" if logins else f"--{prefix}no-creds",
        ]

    async def _skopeo(self, *arguments: str, timeout: float = 120) -> bytes:
        options = [f"--tmpdir={self._scratch}"]
        if not os.path.exists("/etc/containers/policy.json"):
            options.append("--insecure-policy")
        try:
            return await run_tool(
                "skopeo", *options, *arguments, cwd=self._scratch, timeout=timeout, monitored=True
            )
        except ToolError as error:
            local = self._reference.transport != "docker"
            otherwise = BadImage(f"it is corrupt ({error})") if local else ImageError(str(error))
            raise explain(error, otherwise) from None


def _digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
