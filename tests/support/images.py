"""Images built from this machine's Debian packages, a registry on loopback, and loop disks.

image = busybox_image(tmp_path / "busybox")      # image.name is `oci:PATH:latest`
with Registry(tmp_path / "registry") as registry:
    name = registry.push(redis_image(tmp_path / "redis"), "redis:7")
with loop_mount(tmp_path / "disk", "btrfs") as folder: ...
"""

import base64
import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from opentwine.host.containers.check import missing_for_containers
from opentwine.host.containers.platforms import ARCHITECTURE
from opentwine.host.network.check import missing_for_network
from opentwine.host.network.settings import NetworkSettings
from support.waiting import wait_until

OCI = "application/vnd.oci.image"
PASSWD = "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\nredis:x:999:999::/data:\n"
GROUP = "root:x:0:\napp:x:1000:\nredis:x:999:\nstaff:x:50:app\n"
# The bcrypt hash of Registry.PASSWORD, which is the only kind that the registry reads.
_PASSWORD_HASH = "$2b$04$7Tnx4pAI0tdbdNRzSaJYXuvIy2mLMSUqsHfDLUJRmEA0fALwMC3mO"


def needs(*tools):
    """A mark that skips where root or one of the tools is missing."""
    lacks = [tool for tool in tools if not shutil.which(tool)] + ["root"] * (os.geteuid() != 0)
    return pytest.mark.skipif(bool(lacks), reason=f"needs {', '.join(lacks)}")


def needs_containers():
    """A mark that skips where containers cannot run."""
    lacks = missing_for_containers(Path(os.environ.get("TMPDIR", "/tmp")))
    lacks += ["busybox-static is not installed"] * (not shutil.which("busybox"))
    return pytest.mark.skipif(bool(lacks), reason="; ".join(lacks))


def needs_private_network():
    """A mark that skips where tasks with `network: private` cannot run."""
    lacks = missing_for_network("127.0.0.1", NetworkSettings())
    lacks += ["conntrack is not installed"] * (not shutil.which("conntrack"))
    return pytest.mark.skipif(bool(lacks), reason="; ".join(lacks))


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def entry(name, content=b"", *, kind=tarfile.REGTYPE, mode=0o644, **fields):
    """One member of a layer. `fields` are TarInfo's, such as `uid` or `devmajor`."""
    content = content.encode() if isinstance(content, str) else content
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.size = kind, mode, len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def folder(name, mode=0o755, **fields):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, **fields)


def link(name, target):
    return entry(name, kind=tarfile.SYMTYPE, mode=0o777, linkname=str(target))


def layer(*entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content))
    return archive.getvalue()


def program(name):
    """The entries for one of this machine's programs and the libraries that it loads."""
    path = shutil.which(name) or name
    listing = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
    files = [path, *re.findall(r"(/\S+) \(0x", listing)]
    return [entry(file.lstrip("/"), Path(file).read_bytes(), mode=0o755) for file in files]


@functools.cache
def busybox_layer():
    applets = set(run("busybox", "--list").split()) - {"busybox"}
    return layer(
        *map(folder, (".", "bin", "etc", "root", "home")),
        folder("tmp", 0o1777),
        entry("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755),
        *(link(f"bin/{applet}", "busybox") for applet in sorted(applets)),
        entry("etc/passwd", PASSWD),
        entry("etc/group", GROUP),
    )


@dataclass
class BuiltImage:
    layout: Path
    tag: str
    digest: str
    layers: list[Path]

    @property
    def name(self):
        return f"oci:{self.layout}:{self.tag}"


def add_blob(layout, kind, content):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(content).hexdigest()
    (layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (layout / "blobs/sha256" / digest).write_bytes(content)
    return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}


def add_tag(layout, tag, descriptor):
    note = {"org.opencontainers.image.ref.name": tag}
    index = layout / "index.json"
    others = json.loads(index.read_text())["manifests"] if index.exists() else []
    kept = [each for each in others if each["annotations"] != note]
    manifests = [*kept, descriptor | {"annotations": note}]
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


@functools.lru_cache(maxsize=8)
def _compress(content):
    return gzip.compress(content, compresslevel=1, mtime=0)


def build_image(layout, *layers, tag="latest", architecture=ARCHITECTURE, **config):
    """`config` has the OCI names: `Entrypoint`, `Cmd`, `Env`, `User`, `WorkingDir`."""
    blobs = [add_blob(layout, "layer.v1.tar+gzip", _compress(each)) for each in layers]
    diff_ids = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in layers]
    image = {"os": "linux", "architecture": architecture, "config": config}
    image["rootfs"] = {"type": "layers", "diff_ids": diff_ids}
    manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "layers": blobs}
    manifest["config"] = add_blob(layout, "config.v1+json", image)
    descriptor = add_blob(layout, "manifest.v1+json", manifest)
    add_tag(layout, tag, descriptor)
    paths = [layout / "blobs" / blob["digest"].replace(":", "/") for blob in blobs]
    return BuiltImage(layout, tag, descriptor["digest"], paths)


def busybox_image(layout, *entries, **options):
    """With the users root, app and redis. `entries` go into a second layer."""
    return build_image(layout, busybox_layer(), *[layer(*entries)] * bool(entries), **options)


def redis_image(layout, **options):
    """Runs as `redis` in /data, and takes redis-server's options as `args`."""
    config = {"Entrypoint": ["redis-server"], "User": "redis", "WorkingDir": "/data"}
    data = folder("data", uid=999, gid=999)
    return busybox_image(layout, data, *program("redis-server"), **config | options)


class Registry:
    """Debian's docker-registry on a free port. With `login`, it needs the login in `auth_file`."""

    USER, PASSWORD = "tester", "opentwine-test"

    def __init__(self, folder, login=False):
        self.folder = folder
        self.login = login
        self.auth_file = folder / "auth.json"

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder)}},
            "http": {"addr": "127.0.0.1:0"},
        }
        if self.login:
            passwords = self.folder / "htpasswd"
            passwords.write_text(f"{self.USER}:{_PASSWORD_HASH}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(passwords)}}
        (self.folder / "config.yml").write_text(json.dumps(config))
        with (self.folder / "log").open("w") as log:
            command = ["docker-registry", "serve", self.folder / "config.yml"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            self.address = wait_until(lambda: re.search(r"listening on ([0-9.:]+)", self.log()))[1]
        except BaseException:
            self.__exit__()
            raise
        self.write_login(self.auth_file, self.PASSWORD)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def log(self):
        return (self.folder / "log").read_text()

    def write_login(self, file, password):
        login = base64.b64encode(f"{self.USER}:{password}".encode()).decode()
        file.write_text(json.dumps({"auths": {self.address: {"auth": login}}}))

    def push(self, image, name, *options):
        """Returns the name for a job's `image`."""
        access = ["--dest-tls-verify=false", f"--dest-authfile={self.auth_file}"]
        pushed = f"{self.address}/{name}"
        run("skopeo", "copy", "--all", "-q", *access, *options, image.name, f"docker://{pushed}")
        return pushed

    def corrupt(self, blob):
        """Damages the registry's copy of one of `image.layers`."""
        flip_a_byte(next(self.folder.glob(f"docker/registry/v2/blobs/*/*/{blob.name}/data")))


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0xFF
    file.write_bytes(content)


@contextlib.contextmanager
def loop_device(file, size="512M"):
    run("truncate", "-s", size, file)
    device = Path(run("losetup", "--find", "--show", file).strip())
    try:
        yield device
    finally:
        run("losetup", "--detach", device)
        file.unlink()


@contextlib.contextmanager
def loop_mount(path, kind="btrfs", size="1G"):
    """A new filesystem at `path`. It goes away afterwards, with whatever is mounted below it."""
    path.mkdir(parents=True, exist_ok=True)
    with loop_device(path.with_name(f"{path.name}.img"), size) as device:
        run(f"mkfs.{kind}", "-q", device)
        run("mount", device, path)
        try:
            yield path
        finally:
            run("umount", "--lazy", path)


def mounts_under(path):
    targets = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    return [at for at in targets if at.replace("\\040", " ").startswith(f"{path}/")]
