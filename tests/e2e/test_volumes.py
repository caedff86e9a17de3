"""Volumes in a stack: hosts 1 and 4 have btrfs, host 2 the machine's disk, host 3 a small one."""

import contextlib
import itertools
import json
import os
import subprocess

import pytest

from support import images
from support.receiver import Receiver
from support.volumes import Writer
from support.waiting import wait_until

pytestmark = images.needs("rsync", "restic", "mkfs.btrfs", "mkfs.ext4")
MIB = 2**20
SETTINGS = {"TW_KEEP_OLD_VOLUMES_FOR": "4s", "TW_VOLUME_COPY_RATE": "8Mi", "TW_LOST_AFTER": "5m"}


@pytest.fixture(scope="module")
def stack(new_module_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    with (
        images.loop_mount(folder / "hosts/host-1/volumes", "btrfs"),
        images.loop_mount(folder / "hosts/host-4/volumes", "btrfs"),
        images.loop_mount(folder / "hosts/host-3/volumes", "ext4", "16M"),
    ):
        made = new_module_stack(folder=folder, hosts=4, env=SETTINGS, wait=False)
        try:
            yield made.wait_ready()
        finally:
            made.down()


@pytest.fixture
def writer(stack, tmp_path):
    made = []

    def make(name, on="host-1", **fields):
        made.append(Writer(stack, name, tmp_path, on=on, **fields))
        if made[-1].host != on:
            stack.tw("volume", "move", name, "--task", 0, "--to", on)
        return made[-1]

    yield make
    for each in made:
        stack.tw("job", "delete", each.name, "--volumes")
        wait_until(each.copies, holds=lambda copies: not copies)


def test_a_task_moves_with_its_data_and_the_old_copy_goes_after_the_grace_period(stack, writer):
    job = writer("moved")
    old = job.folder()
    (old / "ballast").write_bytes(ballast := os.urandom(20 * MIB))
    moved = stack.tw("volume", "move", "moved", "--task", 0, "--to", "host-2").stdout
    assert "copying" in moved and moved.endswith("moved from host-1 to host-2\n")
    job.assert_nothing_lost("host-2")
    assert (job.folder() / "ballast").read_bytes() == ballast
    wait_until(job.copies, holds=lambda copies: copies == [job.folder().parent])
    said = [each["message"] for each in stack.get("events", job="moved")]
    assert "the budget approved the move of task 0 (restart)" in said


def test_bad_requests_say_what_is_wrong(stack, writer):
    writer("asked")
    for arguments, message in [
        ("move asked --task 0 --to host-1", "is on host-1 already"),
        ("move asked --task 0 --to nowhere", "there is no host nowhere"),
        ("move asked --task 7 --to host-2", "has no task 7"),
        ("restore asked --task 0", "has no backup of task 0"),
        ("backup nothing", "there is no job nothing"),
    ]:
        done = stack.tw("volume", *arguments.split(), check=False)
        assert done.returncode and message in done.stderr
    with stack.http_as(stack.token("reader")) as viewer:
        assert viewer.post("/api/v1/jobs/asked/volumes/backup").status_code == 403


@pytest.mark.parametrize(
    "full_at", [pytest.param("the first copy", marks=pytest.mark.slow), "the last copy"]
)
def test_a_full_destination_leaves_the_task_where_it_was(stack, writer, full_at):
    job = writer("too-big")
    big = job.folder() / ("big" if full_at == "the first copy" else "grows-at-the-stop")
    big.write_bytes(os.urandom(20 * MIB if full_at == "the first copy" else 1))
    work = job.begin("move", task=0, to="host-3")
    ended = wait_until(lambda: job.work(work), holds=lambda each: each["ended_at"])
    assert ended["phase"] == "failed" and "host-3: the disk is full" in ended["error"]
    job.assert_nothing_lost("host-1")
    wait_until(job.copies, holds=lambda copies: copies == [big.parents[1]])


PARTS = ["source", "destination", "scheduler", "temporal"]
PHASES = ["reserving", "copying", "finishing", "starting", "keeping"]
EVERY_CRASH = [
    *itertools.product(PARTS, PHASES, ["host-2"]),
    *itertools.product(PARTS[:2], ["copying", "finishing"], ["host-4"]),
]
IN_EACH_RUN = [("source", "finishing", "host-2"), ("destination", "finishing", "host-4")]
CRASHES = [
    pytest.param(*crash, marks=() if crash in IN_EACH_RUN else pytest.mark.slow)
    for crash in EVERY_CRASH
]


@pytest.mark.parametrize(("part", "phase", "to"), CRASHES)
def test_a_move_loses_nothing_when_a_part_is_killed(stack, writer, part, phase, to):
    job = writer(f"{part}-{phase}-{to}", update={"min_healthy": "1s"})
    (job.folder() / "ballast").write_bytes(ballast := os.urandom(16 * MIB))
    name = {"source": "host-1", "destination": to}.get(part, part)
    work = job.begin("move", task=0, to=to)

    def has_come(now):
        is_under_way = now["phase"] != "copying" or now["bytes"] or now["ready"]
        order = ["reserving", "copying", "finishing", "verified", "starting", "keeping", "done"]
        return order.index(now["phase"]) >= order.index(phase) and is_under_way

    wait_until(lambda: job.work(work), holds=has_come, interval=0.01)
    stack.crash(name)
    stack.start(name)
    ended = wait_until(lambda: job.work(work), holds=lambda each: each["ended_at"])
    assert (ended["phase"], ended["error"]) == ("done", "")
    job.assert_nothing_lost(to)
    assert (job.folder() / "ballast").read_bytes() == ballast
    wait_until(job.copies, holds=lambda copies: copies == [job.folder().parent])


def test_sizes_hold_on_btrfs_and_an_excess_is_reported_elsewhere(stack, writer):
    held, loose = (
        writer(f"on-{host}", host, volume={"size": "8Mi"}) for host in ("host-1", "host-2")
    )
    script = "dd if=/dev/urandom of=big bs=1M count=12 conv=fsync"
    done = [
        subprocess.run(script.split(), cwd=j.folder(), capture_output=True) for j in (held, loose)
    ]
    assert b"quota exceeded" in done[0].stderr and done[1].returncode == 0
    wait_until(lambda: held.volumes("in_use")[0]["enforced"])
    wait_until(lambda: loose.volumes("in_use")[0]["excess"] >= 4 * MIB)
    assert "over its size" in stack.tw("volume", "list", loose.name).stdout
    assert "over its size" in stack.http.get("/volumes").text
    assert len(stack.get("events", job=loose.name, kind="volume.too_large")) == 1


def test_the_list_shows_what_no_job_uses_and_a_team_sees_only_its_own(stack, writer):
    job = writer("shelved", "host-2")
    stack.tw("job", "delete", "shelved")
    stray = stack.folder / "hosts/host-2/volumes/forgotten.3.17/data"
    stray.mkdir(parents=True)
    wanted = {("shelved", "unused"), ("forgotten", "unknown")}
    wait_until(lambda: {(v["job"], v["state"]) for v in stack.get("volumes")} == wanted)
    first = stack.http.get("/api/v1/volumes", params={"limit": 1})
    second = stack.get("volumes", after=first.headers["TW-Next"])
    assert [each["job"] for each in first.json() + second] == ["forgotten", job.name]
    stack.tw("apply", "-", input="kind: entitlement\nname: others")
    assert (
        stack.tw_json("volume", "list", token=stack.token("operator", entitlement="others")) == []
    )


def test_backups_are_kept_as_asked_and_a_restore_leaves_other_volumes_alone(stack, writer):
    before = ["sh", "-c", "echo dumped >> ${volumes.data}/dump"]
    volumes = {
        "data": {"path": "/d", "backup": {"keep": 2, "before": before}},
        "own": {"path": "/o"},
    }
    job = writer("saved", volumes=volumes)
    made = [stack.tw_json("volume", "backup", "saved")[0]["backup"] for _ in range(3)]
    listed = stack.tw_json("volume", "backups", "saved")
    assert [each["id"] for each in listed] == [made[2], made[1]]
    assert (listed[0]["consistency"], listed[0]["volumes"]) == ("snapshot", ["data"])
    env = os.environ | {"RESTIC_PASSWORD": "dev"}
    in_repository = ["restic", "-r", stack.folder / "backups/default", "snapshots", "--json"]
    assert len(json.loads(subprocess.check_output([*in_repository, "--no-cache"], env=env))) == 2
    assert [bool(each["last_backup"]) for each in job.volumes("in_use")] == [True, False]

    (job.folder("own") / "note").write_text("not in any backup")
    replaced = job.folder()
    stack.tw("volume", "restore", "saved", "--task", 0, "--backup", made[1][:8])
    assert (job.folder() / "dump").read_text() == "dumped\n" * 2
    assert (job.folder("own") / "note").read_text() == "not in any backup"
    wait_until(lambda: not replaced.exists())


def test_a_failed_backup_shows_until_one_succeeds(stack, writer):
    before = ["sh", "-c", "cat ${volumes.data}/allowed"]
    job = writer("failing", volume={"backup": {"before": before}})
    with contextlib.closing(Receiver()) as receiver:
        stack.tw("notification", "destination", "chat", receiver.url)
        notification = "kind: notification\nname: backups\nevents: [backup.failed]\nto: chat"
        stack.tw("apply", "-", input=notification)
        done = stack.tw("volume", "backup", "failing", check=False)
        ((title, body),) = wait_until(lambda: receiver.messages)
    assert title.endswith("job failing: backup failed") and "No such file" in body
    assert done.returncode == 1 and "No such file" in done.stderr
    wait_until(lambda: "backup of task 0 failed" in stack.get("jobs/failing")["backup_fault"])
    assert "No such file" in stack.tw("job", "status", "failing").stdout
    assert 'id="backup-fault"' in stack.http.get("/jobs/failing").text
    assert 'id="backup-fault-failing"' in stack.http.get("/").text
    wait_until(lambda: "opentwine_backups_failing 1" in stack.http.get("/metrics").text)
    (job.folder() / "allowed").touch()
    stack.tw("volume", "backup", "failing")
    wait_until(lambda: not stack.get("jobs/failing")["backup_fault"])


def test_retiring_a_host_takes_the_data_along(stack, writer):
    job = writer("retired", "host-3", volume={"copy_on_move": True})
    (fate,) = stack.tw_json("host", "drain", "host-3", "--impact=host_loss", "--dry-run")["tasks"]
    assert (fate["action"], fate["deletes_data"], fate["blocked"]) == ("move", False, False)
    stack.tw("host", "drain", "host-3", "--impact=host_loss")
    assert job.host != "host-3"
    job.assert_nothing_lost(job.host)
    wait_until(job.copies, holds=lambda copies: copies == [job.folder().parent])
