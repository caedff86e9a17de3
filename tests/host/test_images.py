import asyncio
import dataclasses
import http.server
import json
import os
import shutil
import tarfile
import threading
import time

import pytest

from opentwine.host.containers import pull
from opentwine.host.containers.images import ImageStore
from opentwine.host.containers.platforms import ARCHITECTURE, Cpu, Platform
from opentwine.host.containers.reference import BadImage, parse_reference
from opentwine.host.containers.settings import ContainerSettings
from opentwine.schemas.messages.host_steps import FetchImage
from opentwine.schemas.units import MIB
from support import images
from support.images import Registry, build_image, entry, layer, link, loop_mount, needs, run

pytestmark = needs("skopeo", "umoci", "docker-registry")

NO_SUCH_DIGEST = "sha256:" + "0" * 64


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry"), login=True) as running:
        yield running


@pytest.fixture
def new_store(tmp_path, registry):
    def make(folder=tmp_path / "images", **settings):
        usual = {"image_folders": (tmp_path,), "auth_file": registry.auth_file}
        return ImageStore(folder, ContainerSettings(**usual | settings))

    return make


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def small(tmp_path):
    def build(text=str(tmp_path), **options):
        return build_image(tmp_path / "layout", layer(entry("note", text)), **options)

    return build


async def fetch(store, name, digest=None):
    return await store.fetch(FetchImage(job="web", image=name, digest=digest))


async def note_in(store, name, digest=None):
    return ((await store.get(name, digest)).rootfs / "note").read_text()


def assert_refused(store, fetched, reason, permanent=True):
    assert reason in fetched.error
    assert (fetched.digest, fetched.permanent) == (None, permanent)
    assert list(store.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "plain_http"),
    [
        ("redis", False),
        ("registry.example.com/team/api:1.4", False),
        ("127.0.0.1.example.com/api", False),
        ("localhost:5000", False),
        ("listed.example.com:5001/api", False),
        ("listed.example.com:5000/api", True),
        ("localhost:5000/api", True),
        ("docker://127.0.0.9:5000/api:v1", True),
        (f"[::1]:5000/api:v1@{NO_SUCH_DIGEST}", True),
    ],
)
def test_plain_http_is_only_for_loopback_and_listed_registries(name, plain_http):
    settings = ContainerSettings(insecure_registries=("listed.example.com:5000",))
    assert parse_reference(name, settings).plain_http is plain_http


@pytest.mark.parametrize(
    "name", ["", "--help", "dir:/etc", "tarball:/a", "Redis", "a b", "a@sha256:12", "oci:here:v1"]
)
def test_a_malformed_image_name_is_refused(name):
    with pytest.raises(BadImage):
        parse_reference(name, ContainerSettings(dev=True))


@pytest.mark.parametrize("source", ["registry", "docker-format", "zstd", "layout", "archive"])
async def test_an_image_is_fetched_and_its_digest_holds_on_another_host(
    source, small, new_store, registry, tmp_path
):
    image = small(source, Cmd=["serve"])
    options = {"docker-format": ["--format=v2s2"], "zstd": ["--dest-compress-format=zstd"]}
    if source == "archive":
        name = f"docker-archive:{tmp_path}/image.tar"
        run("skopeo", "copy", image.name, name)
    elif source == "layout":
        name = image.name
    else:
        name = registry.push(image, f"{source}:v1", *options.get(source, []))

    first = await new_store().get(name)
    second = await new_store(tmp_path / "other").get(name, first.digest)

    assert (second.rootfs / "note").read_text() == source
    assert second.config.cmd == ["serve"]
    assert source not in ("registry", "layout") or first.digest == image.digest


@pytest.mark.parametrize("source", ["registry", "layout"])
async def test_a_pinned_digest_outlasts_a_moved_tag(source, small, store, registry):
    def publish(image):
        return registry.push(image, "moving:v1") if source == "registry" else image.name

    old = small("old")
    name = publish(old)
    publish(small("new"))

    assert await note_in(store, name, old.digest) == "old"
    assert await note_in(store, name) == "new"
    assert await note_in(store, f"{name}@{old.digest}") == "old"


async def test_a_cached_image_needs_no_source(small, new_store):
    image = small("kept")
    await new_store().get(image.name)
    shutil.rmtree(image.layout)
    assert await note_in(new_store(), image.name, image.digest) == "kept"


async def test_an_index_is_pinned_whole_and_this_platform_is_unpacked(small, store, registry):
    variants = []
    for architecture in ("s390x", ARCHITECTURE):
        image = small(architecture, architecture=architecture)
        descriptor = json.loads((image.layout / "index.json").read_text())["manifests"][0]
        variants.append(descriptor | {"platform": {"os": "linux", "architecture": architecture}})
    index = {"schemaVersion": 2, "mediaType": f"{images.OCI}.index.v1+json", "manifests": variants}
    descriptor = images.add_blob(image.layout, "index.v1+json", index)
    images.add_tag(image.layout, image.tag, descriptor)

    for name in (image.name, registry.push(image, "several:v1")):
        assert (await fetch(store, name)).digest == descriptor["digest"]
        assert await note_in(store, name) == ARCHITECTURE
        await store.clear()


V3 = Cpu(
    "amd64",
    frozenset(
        [
            "cx16",
            "lahf_lm",
            "pni",
            "popcnt",
            "sse4_1",
            "sse4_2",
            "ssse3",
            "abm",
            "avx",
            "avx2",
            "bmi1",
            "bmi2",
            "f16c",
            "fma",
            "movbe",
            "xsave",
        ]
    ),
)


@pytest.mark.parametrize(
    ("cpu", "platform", "runs"),
    [
        (V3, "linux/amd64/v3", True),
        (V3, "linux/amd64/v4", False),
        (V3, "linux/x86_64/", True),
        (V3, "windows/amd64/", False),
        (dataclasses.replace(V3, flags=V3.flags - {"popcnt"}), "linux/amd64/v3", False),
        (Cpu("arm64", frozenset()), "linux/arm64/v8", True),
        (Cpu("arm64", frozenset()), "linux/arm64/v9.0", False),
        (Cpu("arm", frozenset({"vfp"})), "linux/arm/6", True),
        (Cpu("arm", frozenset({"vfp"})), "linux/arm/v7", False),
    ],
)
def test_a_variant_runs_only_on_a_cpu_that_has_its_features(cpu, platform, runs):
    fields = dict(zip(("os", "architecture", "variant"), platform.split("/"), strict=True))
    assert cpu.can_run(Platform(**fields)) is runs


async def test_the_first_entry_that_this_cpu_runs_is_chosen(small, store, monkeypatch):
    monkeypatch.setattr(pull, "this_cpu", lambda: V3)
    layout = small().layout

    def image(note, variant=None, **fields):
        small(note, architecture="amd64")
        descriptor = json.loads((layout / "index.json").read_text())["manifests"][0]
        platform = {"os": "linux", "architecture": "amd64", "variant": variant}
        return descriptor | {"platform": platform} | fields

    def index(*entries):
        return images.add_blob(layout, "index.v1+json", {"schemaVersion": 2, "manifests": entries})

    def named(descriptor):
        images.add_tag(layout, "index", descriptor)
        return f"oci:{layout}:index"

    v4, v3, plain = image("v4", "v4"), image("v3", "v3"), image("plain")
    unknown = [image("new", mediaType="application/x-new"), image("sha", digest="sha512:00")]
    for entries, chosen in [
        ([v4, v3, plain], "v3"),
        ([image("any", platform=None), image("v9", "v9"), *unknown, plain], "plain"),
        ([index(v4), index(v4, v3)], "v3"),
    ]:
        assert await note_in(store, named(index(*entries))) == chosen
    await store.clear()
    refused = await fetch(store, named(index(v4)))
    assert_refused(store, refused, "no variant for linux/amd64/v3 (it has: linux/amd64/v4)")


async def test_an_artifact_that_is_not_an_image_is_refused(store, tmp_path):
    config = images.add_blob(tmp_path, "config", {}) | {"mediaType": "application/x-chart"}
    manifest = {"schemaVersion": 2, "config": config, "layers": []}
    images.add_tag(tmp_path, "v1", images.add_blob(tmp_path, "manifest.v1+json", manifest))
    assert_refused(store, await fetch(store, f"oci:{tmp_path}:v1"), "not a container image")


def errors(*codes, message="it failed"):
    return json.dumps({"errors": [{"code": code, "message": message} for code in codes]})


@pytest.mark.parametrize(
    ("status", "body", "reason", "permanent"),
    [
        (404, errors("NOT_FOUND", message="artifact a/b:v1 not found"), "no such image", True),
        (404, errors("MANIFEST_UNKNOWN"), "no such image", True),
        (404, errors("NAME_UNKNOWN"), "no such image", True),
        (404, "<html>", "no such image", True),
        (404, errors("ONE", "TWO"), "refused the request", True),
        (400, errors("NAME_INVALID"), "name is not valid", True),
        (403, errors("DENIED"), "refused the login", True),
        (403, "<html>", "refused the login", True),
        (405, errors("UNSUPPORTED"), "refused the request", True),
        (412, errors("PROJECTPOLICYVIOLATION"), "refused the request", True),
        (408, "", "has a problem", False),
        (503, errors("UNAVAILABLE", message="not found"), "has a problem", False),
    ],
)
async def test_a_registrys_client_errors_are_permanent_and_its_server_errors_are_not(
    store, status, body, reason, permanent
):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v2/" else status)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # Words in the name must not be taken for the cause.
        fetched = await fetch(store, f"127.0.0.1:{server.server_port}/unauthorized:toomanyrequests")
        server.shutdown()
    assert_refused(store, fetched, reason, permanent)


async def test_a_name_that_only_skopeo_refuses_is_not_retried(store, registry):
    assert_refused(store, await fetch(store, f"{registry.address}/a..b:v1"), "name is not valid")


async def test_an_image_for_another_platform_is_refused(small, store):
    assert_refused(store, await fetch(store, small(architecture="s390x").name), "linux/s390x")


async def test_fetches_at_once_download_once_even_if_the_first_caller_gives_up(
    small, store, registry
):
    image = small()
    name = registry.push(image, "popular:v1")
    first, *others = [asyncio.create_task(fetch(store, name, image.digest)) for _ in range(5)]
    await asyncio.sleep(0)
    first.cancel()

    assert {each.digest for each in await asyncio.gather(*others)} == {image.digest}
    assert registry.log().count(f'"GET /v2/popular/blobs/sha256:{image.layers[0].name}') == 1


async def test_a_missing_image_is_named(small, store, registry, tmp_path):
    for name in (
        f"{registry.address}/absent:v1",
        f"oci:{small().layout}:absent",
        f"oci:{tmp_path}/absent:v1",
        f"docker-archive:{tmp_path}/absent.tar",
    ):
        fetched = await fetch(store, name)
        assert_refused(store, fetched, "no such image")
        assert name in fetched.error


async def test_a_wrong_digest_is_refused(small, store, registry, tmp_path):
    image = small()
    archive = f"docker-archive:{tmp_path}/image.tar"
    run("skopeo", "copy", image.name, archive)
    for name in (image.name, archive, registry.push(image, "wrong:v1")):
        assert_refused(store, await fetch(store, name, NO_SUCH_DIGEST), NO_SUCH_DIGEST)


async def test_a_corrupt_layer_is_refused(small, store, registry, tmp_path):
    image = small()
    pushed = registry.push(image, "corrupt:v1")
    registry.corrupt(image.layers[0])
    images.flip_a_byte(image.layers[0])
    not_a_tar = build_image(tmp_path / "nonsense", b"nonsense" * 1000)
    for name in (pushed, image.name, not_a_tar.name):
        assert_refused(store, await fetch(store, name), "a layer is corrupt")


async def test_a_refused_login_is_named_without_the_password(small, new_store, registry, tmp_path):
    name = registry.push(small(), "private:v1")
    registry.write_login(tmp_path / "wrong.json", "not-the-password")
    for auth_file in (None, tmp_path / "wrong.json"):
        store = new_store(auth_file=auth_file)
        fetched = await fetch(store, name)
        assert_refused(store, fetched, "refused the login")
        assert "not-the-password" not in fetched.error


async def test_a_registry_that_is_down_is_a_temporary_error(store, tmp_path):
    with Registry(tmp_path / "gone") as gone:
        pass
    fetched = await fetch(store, f"{gone.address}/web:v1")
    assert_refused(store, fetched, "cannot be reached", permanent=False)


async def test_local_images_come_only_from_allowed_folders(small, new_store, tmp_path):
    image = small()
    allowed = tmp_path / "lay"
    allowed.mkdir()
    (allowed / "link").symlink_to(image.layout)
    await new_store().get(image.name)

    for path in (image.layout, allowed / "../layout", allowed / "link"):
        fetched = await fetch(new_store(image_folders=(allowed,)), f"oci:{path}", image.digest)
        assert "outside the folders" in fetched.error
    assert (await fetch(new_store(image_folders=(), dev=True), image.name)).error is None


async def test_a_crafted_layer_neither_writes_nor_links_outside_the_image(store, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "token").write_text("secret")
    up = "../" * 20 + str(outside)
    crafted = [
        [entry(f"{up}/token", "x"), entry(f"{outside}/new", "x")],
        [link("door", outside), entry("door/token", "x")],
        [link("door", up), entry("door/.wh.token")],
        [entry("hard", kind=tarfile.LNKTYPE, linkname=f"{up}/token")],
    ]
    for entries in crafted:
        await fetch(store, build_image(tmp_path / "layout", *map(layer, entries)).name)

    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("token", "secret")]
    assert (outside / "token").stat().st_nlink == 1
    assert store.folder.stat().st_mode & 0o077 == 0


@needs("mkfs.ext4")
async def test_an_image_that_would_fill_the_disk_is_refused_first(new_store, tmp_path):
    large = build_image(tmp_path / "large", layer(entry("noise", os.urandom(6 * MIB))))
    swelling = build_image(tmp_path / "swelling", layer(entry("zeros", bytes(40 * MIB))))
    with loop_mount(tmp_path / "disk", "ext4", "64M") as disk:
        store = new_store(disk / "images", keep_free=shutil.disk_usage(disk).free - 10 * MIB)
        assert_refused(store, await fetch(store, large.name), "needs at least 12 MiB", False)
        assert_refused(store, await fetch(store, swelling.name), "disk is full", False)


async def test_garbage_collection_spares_what_is_used_or_fresh(small, new_store, tmp_path):
    store = new_store(min_image_age=60, max_image_age=3600)
    ages = {"old": 7200, "used": 7200, "abandoned": 7200, "idle": 600, "fresh": 0}
    got = {name: await store.get(small(name).name) for name in ages}
    store.retain(got["used"], "a", tmp_path)
    store.retain(got["abandoned"], "b", tmp_path / "gone")
    for name, age in ages.items():
        os.utime(got[name].rootfs.parent / "users", (0, time.time() - age))
    (store.folder / "scratch-of-a-dead-agent").mkdir()

    def left():
        return {name for name, image in got.items() if image.rootfs.exists()}

    await store.collect_garbage()
    assert left() - {"idle"} == {"used", "fresh"}
    assert len(list(store.folder.iterdir())) == len(left())
    await store.collect_garbage(room=2**60)
    assert left() == {"used", "fresh"}
    await store.clear()
    assert left() == {"used"}
    store.release("a")
    await store.clear()
    assert left() == set()
