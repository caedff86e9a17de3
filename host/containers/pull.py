"""Reads one image from its source with skopeo, and unpacks it with umoci."""

import hashlib
import json
import os
import platform
import re
from pathlib import Path

from pydantic import Field, ValidationError

from ...schemas.base import Message
from .reference import DIGEST, BadImage, ImageError, Reference
from .settings import ContainerSettings
from .tools import ToolError, run_tool

_LONGEST_PULL = 3600
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm"}
ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())

# Each row has a pattern in a tool's error, its meaning, and whether the error is permanent. The
# first row that matches is used.
_CAUSES = [
    ("no space left|quota exceeded", "this host's disk is full", False),
    ("toomanyrequests|too many requests", "the registry limits this host's requests", False),
    ("digest did not match|digest mismatch|diffid mismatch", "a layer is corrupt", True),
    ("gzip: |flate: |invalid tar header", "a layer is corrupt", True),
    ("does not match provided manifest digest", "its manifest is corrupt", True),
    ("unauthorized|denied:|invalid username|40[13] \\(", "the registry refused the login", True),
    ("manifest unknown|name unknown|404 \\(|no descriptor found", "there is no such image", True),
    ("blob unknown|no such file", "a part of it is missing", True),
    ("image rejected", "this host's signature policy rejects it", True),
    ("x509|HTTP response to HTTPS", "the registry has no certificate that this host trusts", False),
    ("dial tcp|pinging|did not finish", "the registry cannot be reached", False),
    ("not installed", "this host cannot run containers", False),
]


class ImageConfig(Message):
    """The image's defaults for running it."""

    user: str | None = Field(default=None, alias="User")
    env: list[str] | None = Field(default=None, alias="Env")
    entrypoint: list[str] | None = Field(default=None, alias="Entrypoint")
    cmd: list[str] | None = Field(default=None, alias="Cmd")
    workdir: str | None = Field(default=None, alias="WorkingDir")


class _Platform(Message):
    os: str = ""
    architecture: str = ""
    config: ImageConfig | None = None

    @property
    def fits(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", ARCHITECTURE)


class _Descriptor(Message):
    digest: str = Field(pattern=f"^{DIGEST.pattern}$")
    size: int = 0
    urls: list[str] | None = None
    platform: _Platform = Field(default_factory=_Platform)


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

    async def resolve(self) -> str:
        """Returns the digest that the image's tag points to now."""
        return _digest_of(await self._inspect(str(self._reference)))

    async def measure(self, digest: str) -> int:
        """Chooses this host's platform, and returns the number of bytes to download."""
        manifest = await self._select(digest)
        if manifest.manifests is not None:
            fitting = [entry for entry in manifest.manifests if entry.platform.fits]
            if not fitting:
                raise BadImage(f"it has no variant for linux/{ARCHITECTURE}")
            manifest = await self._select(fitting[0].digest)
        if manifest.config is None:
            raise BadImage("its manifest is neither OCI nor Docker's version 2: push it again")
        layers = manifest.layers or []
        if any(part.urls for part in (manifest.config, *layers)):
            raise BadImage("it has foreign layers, which would have to be fetched from other URLs")
        return sum(max(layer.size, 0) for layer in layers)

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
            image = _Platform.model_validate_json(await self._inspect("oci:layout", "--config"))
        except ValidationError:
            raise BadImage("its configuration is corrupt") from None
        if not image.fits:
            raise BadImage(f"it is for {image.os}/{image.architecture}, not linux/{ARCHITECTURE}")
        try:
            unpack = ["umoci", "raw", "unpack", "--image", "layout:image", "rootfs"]
            await run_tool(*unpack, cwd=self._scratch, timeout=_LONGEST_PULL, monitored=True)
        except ToolError as error:
            raise _explain(error, BadImage(f"a layer is corrupt ({error})")) from None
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
            raise _explain(error, otherwise) from None


def _digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _explain(error: ToolError, otherwise: ImageError) -> ImageError:
    for pattern, meaning, permanent in _CAUSES:
        if re.search(pattern, str(error), re.IGNORECASE):
            return (BadImage if permanent else ImageError)(f"{meaning} ({error})")
    return otherwise
