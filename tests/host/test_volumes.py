"""What a host does to volumes, with real rsync, restic and filesystems."""

import asyncio
import contextlib
import errno
import mmap
import os
import stat
import subprocess
import time

import pytest

from opentwine.host.driver import VolumeMount
from opentwine.host.errors import SetupError
from opentwine.host.volumes import destination, storage, tunnel
from opentwine.host.volumes.restic import Restic
from opentwine.host.volumes.source import Source
from opentwine.schemas.messages.volumes import Instructions, WorkReply
from support import images
from support.waiting import eventually

pytestmark = images.needs("rsync", "restic", "mkfs.btrfs", "mkfs.ext4")
MIB = 2**20


def fill(volume):
    """Everything that a copy could lose."""
    (volume / "deep/er").mkdir(parents=True)
    (volume / "deep/er/file").write_text("text")
    (volume / "odd \n name é").write_text("odd")
    (volume / ".hidden").write_text("hidden")
    os.link(volume / "deep/er/file", volume / "hard")
    (volume / "absolute").symlink_to("/etc/passwd")
    (volume / "upwards").symlink_to("../../../nowhere")
    os.mkfifo(volume / "pipe")
    with open(volume / "sparse", "wb") as file:
        file.seek(64 * MIB)
        file.write(b"end")
    os.chown(volume / "hard", 1234, 5678)
    os.chmod(volume / "hard", 0o4750)
    os.setxattr(volume / "hard", "user.colour", b"blue")
    os.setxattr(volume / "deep", "trusted.kind", b"folder")
    os.chown(volume, 999, 999)
    volume.chmod(0o700)


def survey(volume):
    found = {}
    for path in (volume, *volume.rglob("*")):
        info = path.lstat()
        facts = [info.st_mode, info.st_uid, info.st_gid]
        if stat.S_ISLNK(info.st_mode):
            facts.append(os.readlink(path))
        else:
            facts += [{name: os.getxattr(path, name) for name in os.listxattr(path)}]
        if stat.S_ISREG(info.st_mode):
            facts += [info.st_nlink, info.st_mtime_ns, hash(path.read_bytes())]
        found[str(path.relative_to(volume))] = facts
    return found


class Move:
    def __init__(self, old, new):
        self.old, self.new = old / "job.0.1", new / "job.0.2"
        self.source, self.since = Source("127.0.0.1", 0), None

    async def offer(self, **fields):
        given = Instructions(
            volumes=["data"], token="token", source_address="127.0.0.1", changed_since=self.since
        ).model_copy(update=fields)
        given.offer = await self.source.offer(self.old, given)
        return given

    async def copy(self, **fields):
        given, progress = await self.offer(**fields), WorkReply()
        await destination.pull(self.new, given, progress)
        self.since = given.offer.at
        return progress


@pytest.fixture(params=["with rsync", "with btrfs send"])
async def move(request, tmp_path):
    with contextlib.ExitStack() as disks:
        old, new = (
            disks.enter_context(images.loop_mount(tmp_path / name))
            if "btrfs" in request.param
            else tmp_path
            for name in ("old", "new")
        )
        await provide(old, 0)
        made = Move(old, new)
        yield made
        await made.source.close()


async def test_a_copy_keeps_owners_modes_links_holes_and_attributes(move):
    fill(move.old / "data")
    (move.old / "data/short-lived").write_text("gone by the last pass")
    assert (await move.copy()).bytes
    # Otherwise all that was written in the second before the first pass is compared again.
    move.since = time.time()
    (move.old / "data/short-lived").unlink()
    (move.old / "data/hard").write_text("changed")
    assert (await move.copy(is_last=True)).bytes < MIB
    assert survey(move.new / "data") == survey(move.old / "data")
    assert (move.new / "data/sparse").stat().st_blocks * 512 < MIB


async def test_the_last_copy_finds_changes_that_size_and_mtime_do_not_show(move):
    disguised, mapped = move.old / "data/disguised", move.old / "data/mapped"
    disguised.write_text("before")
    mapped.write_bytes(bytes(4096))
    with open(mapped, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:5] = b"first"
        await move.copy()
        memory[:5] = b"later"
    times = disguised.stat()
    disguised.write_text("after!")
    os.utime(disguised, ns=(times.st_atime_ns, times.st_mtime_ns))
    await move.copy(is_last=True)
    assert survey(move.new / "data") == survey(move.old / "data")


async def test_the_last_copy_follows_files_that_have_become_something_else(move, tmp_path):
    data, outside = move.old / "data", tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("not in the volume")
    untouched = survey(outside)
    (data / "folder").symlink_to(outside)
    (data / "one").write_text("shared")
    os.link(data / "one", data / "two")
    for name in ("zeroed", "cut"):
        (data / name).write_bytes(os.urandom(MIB))
    await move.copy()
    for name in ("folder", "two"):
        (data / name).unlink()
    (data / "folder").mkdir()
    for name in ("folder/file", "two"):
        (data / name).write_text("its own")
    os.truncate(data / "cut", 1000)
    os.truncate(data / "zeroed", 5000)
    os.truncate(data / "zeroed", 2 * MIB)
    await move.copy(is_last=True)
    assert survey(move.new / "data") == survey(data)
    assert survey(outside) == untouched


async def test_a_last_copy_of_a_volume_that_still_changes_is_not_accepted(move):
    script = "while :; do echo more >> log; sleep 0.002; done"
    with subprocess.Popen(["sh", "-c", script], cwd=move.old / "data") as writer:
        try:
            with pytest.raises(SetupError, match="differs from its source"):
                await move.copy(is_last=True)
        finally:
            writer.kill()


async def test_the_source_needs_the_token_and_the_destination_the_certificate(move):
    given = await move.offer()
    with pytest.raises(SetupError, match="does not offer"):
        await destination.pull(move.new, given.model_copy(update={"token": "other"}), WorkReply())
    given.offer.certificate = tunnel.new_identity()[1]
    with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
        await destination.pull(move.new, given, WorkReply())


async def test_a_copy_keeps_to_its_rate_and_shows_its_progress(move):
    (move.old / "data/big").write_bytes(os.urandom(6 * MIB))
    given, progress, seen = await move.offer(bytes_per_second=2 * MIB), WorkReply(), set()
    began, pulling = (
        time.monotonic(),
        asyncio.create_task(destination.pull(move.new, given, progress)),
    )
    while not (await asyncio.wait([pulling], timeout=0.1))[0]:
        seen.add(progress.percent)
    pulling.result()
    assert time.monotonic() - began > 2
    assert any(0 < percent < 100 for percent in seen)


async def test_a_copy_that_a_task_has_used_is_never_filled_again(move):
    await move.copy()
    await storage.provide([VolumeMount("data", move.new / "data", "/data")])
    (move.new / "data/newer").write_text("only here")
    with pytest.raises(SetupError, match="a task has used"):
        await move.copy()
    assert (move.new / "data/newer").exists()


@pytest.mark.parametrize(("kind", "size", "data"), [("ext4", "8M", 16), ("btrfs", "128M", 128)])
async def test_a_full_disk_is_named_and_can_be_emptied(tmp_path, btrfs, kind, size, data):
    with images.loop_mount(tmp_path / "small", kind, size) as small:
        move = Move(btrfs, small)
        write(await provide(btrfs, 0) / "big", data)
        with pytest.raises(SetupError, match="the disk is full"):
            await move.copy()
        await move.source.close()
        await storage.delete(move.new)
        assert not move.new.exists()


between_btrfs = pytest.mark.parametrize("move", ["with btrfs send"], indirect=True)


@between_btrfs
async def test_between_btrfs_disks_only_changed_blocks_are_sent_and_the_size_holds(move):
    data = move.old / "data"
    write(data / "table", 16)
    images.run("btrfs", "subvolume", "create", data / "inner")
    (data / "inner/file").write_text("in no snapshot of the volume")
    await move.copy()
    with open(data / "table", "r+b") as file:
        file.seek(5 * MIB)
        file.write(b"one page")
    assert 0 < (await move.copy(is_last=True)).bytes < 64 * 1024
    assert survey(move.new / "data") == survey(data)
    await storage.provide([VolumeMount("data", move.new / "data", "/data", size=24 * MIB)])
    with pytest.raises(OSError, match="quota"):
        write(move.new / "data/more", 16)
    for volume_set in (move.old, move.new):
        await storage.delete(volume_set)
        assert not volume_set.exists()


@between_btrfs
async def test_a_stream_that_is_cut_off_or_has_lost_its_parent_is_sent_again(move):
    await move.copy()
    write(move.old / "data/table", 32)
    given, progress = await move.offer(bytes_per_second=8 * MIB), WorkReply()
    pulling = asyncio.create_task(destination.pull(move.new, given, progress))
    await eventually(lambda: progress.bytes)
    await move.source.close()
    with pytest.raises(SetupError, match="btrfs receive"):
        await pulling
    await move.copy()
    await storage.delete(move.old / storage.SENT)
    await move.copy(is_last=True)
    assert survey(move.new / "data") == survey(move.old / "data")


@pytest.fixture
def btrfs(tmp_path):
    with images.loop_mount(tmp_path / "disk", "btrfs") as folder:
        yield folder


def write(path, mebibytes):
    with open(path, "ab", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(os.urandom(MIB))
        os.fsync(file.fileno())


async def provide(folder, mebibytes):
    volume = folder / "job.0.1/data"
    await storage.provide([VolumeMount("data", volume, "/data", size=mebibytes * MIB)])
    return volume


async def test_on_btrfs_a_volume_cannot_grow_past_its_size_until_that_is_raised(btrfs):
    volume = await provide(btrfs, 16)
    with pytest.raises(OSError) as refused:
        write(volume / "file", 24)
    assert refused.value.errno == errno.EDQUOT
    await storage.flush(volume)
    used, enforced = await storage.measure(volume)
    assert enforced and 8 * MIB < used <= 16 * MIB
    write(await provide(btrfs, 64) / "file", 24)
    await storage.delete(volume.parent)
    assert not volume.parent.exists()


@pytest.mark.parametrize("made_by", ["release 0.1.0", "a job without a size"])
async def test_a_volume_that_is_too_large_already_is_measured_and_stays_writable(btrfs, made_by):
    volume = btrfs / "job.0.1/data"
    volume.mkdir(parents=True) if made_by == "release 0.1.0" else await provide(btrfs, 0)
    write(volume / "file", 24)
    await provide(btrfs, 16)
    write(volume / "file", 1)
    await storage.flush(volume)
    used, enforced = await storage.measure(volume)
    assert used >= 25 * MIB and not enforced


@pytest.mark.parametrize(("on_btrfs", "consistency"), [(True, "snapshot"), (False, "live")])
async def test_a_backup_comes_back_whole(tmp_path, btrfs, on_btrfs, consistency):
    volume = await provide(btrfs if on_btrfs else tmp_path, 0)
    fill(volume)
    env = {"RESTIC_REPOSITORY": str(tmp_path / "repository"), "RESTIC_PASSWORD": "secret"}
    given, made = Instructions(volumes=["data"], restic_env=env), WorkReply(consistency="live")
    await Restic(given, tmp_path / "cache").back_up(volume.parent, "job.0", made)
    assert (made.consistency, os.listdir(volume.parent)) == (consistency, ["data"])
    given.snapshots = [made.snapshot]
    await Restic(given, tmp_path / "cache").restore(btrfs / "job.0.2")
    assert survey(btrfs / "job.0.2/data") == survey(volume)


async def test_a_live_backup_does_not_fail_for_files_that_are_deleted_meanwhile(tmp_path):
    volume = await provide(tmp_path, 0)
    env = {"RESTIC_REPOSITORY": str(tmp_path / "repository"), "RESTIC_PASSWORD": "secret"}
    given, made = Instructions(volumes=["data"], restic_env=env), WorkReply(consistency="live")
    script = "n=0; while :; do n=$((n + 1)); x=$(seq -f $n.%g 300); touch $x; rm $x; done"
    with subprocess.Popen(["sh", "-c", script], cwd=volume) as writer:
        try:
            await Restic(given, tmp_path / "cache").back_up(volume.parent, "job.0", made)
        finally:
            writer.kill()
    assert made.snapshot
