"""The workflows for volumes on real databases, with the job in a shard's own. Hosts are played."""

import itertools
import time

import pytest

from opentwine.activities import store_moves, volume_commands
from opentwine.activities.notifications import note_problems
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict
from opentwine.schemas.features import ALL_FEATURES
from opentwine.schemas.messages.steps import StepCall
from opentwine.schemas.messages.volumes import (
    InstructionsRequest,
    Offer,
    UsageReport,
    VolumeUse,
    WorkReply,
)
from opentwine.store.views import volumes as views
from support.procedures import Suspend
from support.split_region import SplitRegion, three_databases

HOUR, GRACE = 3600, 60.0
STORE_MOVE = [
    store_moves.freeze_jobs,
    store_moves.copy_to_new_database,
    store_moves.switch_directory,
    store_moves.delete_from_old_database,
    store_moves.refresh_new_database,
    store_moves.unfreeze_jobs,
]


class VolumeRegion(SplitRegion):
    def __init__(self, database, monkeypatch, folder):
        super().__init__(database, monkeypatch, folder)
        self.settings = self.settings.model_copy(
            update={"dev_backups": folder, "keep_old_volumes_for": GRACE}
        )
        # Each action that a host has finished, with its instructions.
        self.done, self.failing, self._numbers = [], set(), itertools.count(1)
        # Every workflow is terminated during each call to a host, the first time that it is made.
        self.terminating, self._called = False, set()
        self.add_hosts(3, features=ALL_FEATURES)
        self.entitle("shop", shard="shard-2")

    def deploy(self, **volume):
        volumes = {"data": {"path": "/data", "size": "1Mi", **volume}}
        self.apply("db", entitlement="shop", volumes=volumes)
        (host,) = self.places("db")
        return host, next(name for name in self.hosts if name != host)

    def instructions(self, call, **changes):
        fields = dict(call) | changes
        request = InstructionsRequest(**fields, agent_id=fields["host"])
        return self.run(volume_commands.instructions, self.settings, request)

    async def on_host(self, host, call):
        if not hasattr(call, "action"):
            return await super().on_host(host, call)
        if self.terminating and (call.id, call.serial) not in self._called:
            self._called.add((call.id, call.serial))
            self.is_terminated = True
            await Suspend(lambda: False)
        await Suspend(lambda: host not in self.slow)
        given = self.instructions(call)
        if call.action in self.failing:
            return WorkReply(state="failed", detail="no route")
        self.done.append((call, given))
        offer = Offer(port=1, certificate="", at=self.now)
        return WorkReply(state="done", offer=offer, snapshot=f"{next(self._numbers):08x}")

    def _step(self):
        busy = super()._step()
        if vars(self).pop("is_terminated", False):
            self.procedures.terminate_all()
        return busy

    def phase(self, work):
        return self.run(views.work_on, SYSTEM, "db", [work])[0].phase

    def volumes(self):
        return [(each.host, each.state) for each in self.run(views.list_volumes, SYSTEM).items]

    def backups(self):
        return [each.id for each in self.run(views.list_backups, SYSTEM, "db").items]


@pytest.fixture
def region(new_database, monkeypatch, tmp_path):
    with three_databases(new_database) as database:
        yield VolumeRegion(database, monkeypatch, tmp_path)


def test_a_move_that_is_terminated_at_every_call_ends_after_the_grace_period(region):
    source, to = region.deploy()
    region.terminating = True
    (work,) = region.run(volume_commands.move, SYSTEM, "db", 0, to)
    assert region.volumes() == [(source, "in_use"), (to, "incoming")]
    region.until(lambda: region.phase(work) == "keeping", 300)
    assert region.volumes() == [(source, "replaced"), (to, "in_use")]
    last_two = [(call.action, call.host, given.is_last) for call, given in region.done[-2:]]
    assert last_two == [("offer", source, True), ("pull", to, True)]
    assert region.until(lambda: region.deleted_volumes, 2 * GRACE) > GRACE - 10
    region.pass_time(30)
    assert (region.deleted_volumes, region.volumes()) == ([source], [(to, "in_use")])
    assert region.sql("SELECT key FROM outbox WHERE kind = 'volume-move'") == []


def test_only_the_host_whose_action_is_due_gets_instructions(region):
    _, to = region.deploy()
    region.slow.add(to)
    region.run(volume_commands.move, SYSTEM, "db", 0, to)
    region.until(lambda: region.done)
    ((offer, _),) = region.done
    pull = offer.model_copy(
        update={"host": to, "action": "pull", "serial": offer.serial + 1, "volume_id": offer.id}
    )
    assert region.instructions(pull).token == region.done[0][1].token != ""
    (other,) = set(region.hosts) - {to, offer.host}
    for call, changes in [(offer, {}), (pull, {"host": other}), (pull, {"volume_id": 7})]:
        with pytest.raises(Conflict, match="no longer wanted"):
            region.instructions(call, **changes)


def test_scheduled_backups_go_on_in_another_database_and_their_failures_show(region):
    region.deploy(backup={"schedule": "@hourly", "keep": 2})
    region.until(lambda: len(region.done) >= 4, 4 * HOUR)
    assert [call.action for call, _ in region.done] == ["back_up"] * 3 + ["forget"]
    assert region.done[-1][1].snapshots == ["00000001"]
    region.move("shop", "shard-3")
    for step in STORE_MOVE:
        region.run_step(step, StepCall(kind=None, key="shop"))
    region.forget_signals("shard-migration")
    region.lose_workflows()
    region.failing.add("back_up")
    region.until(lambda: len(region.events("backup.failed")) == 2, 3 * HOUR)
    region.pass_time(30)
    # Views read PostgreSQL's own clock, which this region is hours ahead of.
    store, ahead = region.database.stores["shard-3"], region.now - time.time()
    store.run(lambda tx: tx.execute(f"UPDATE jobs SET backup_deadline = backup_deadline - {ahead}"))
    for _ in range(2):
        store.run(note_problems, region.settings)
    region.pass_time(5)
    assert "overdue; the last backup of task 0 failed" in region.status("db").backup_fault
    assert list(region.run(views.failing_backups, SYSTEM, 5)) == ["db"]
    assert len(region.events("backup.overdue")) == 1
    assert region.backups() == ["00000003", "00000002"]
    region.failing.clear()
    region.until(lambda: not region.status("db").backup_fault, 2 * HOUR)


def test_a_restore_that_fails_stops_nothing_and_one_that_works_restarts_the_task(region):
    host, _ = region.deploy()
    (made,) = region.run(volume_commands.back_up, SYSTEM, region.settings, "db", None)
    region.until(lambda: region.phase(made) == "done")
    region.failing.add("restore")
    (work,) = region.run(volume_commands.restore, SYSTEM, "db", 0, None)
    region.until(lambda: region.phase(work) == "failed" and region.deleted_volumes)
    assert len(region.starts) == 1
    region.failing.clear()
    (work,) = region.run(volume_commands.restore, SYSTEM, "db", 0, None)
    region.until(lambda: region.phase(work) == "keeping")
    assert [call.action for call, _ in region.done[1:]] == ["restore", "carry_over"]
    assert region.volumes() == [(host, "replaced"), (host, "in_use")]


def test_an_excess_is_logged_once_and_pages_of_the_list_leave_nothing_out(region):
    host, _ = region.deploy()
    (own,) = region.run(views.list_volumes, SYSTEM).items
    uses = [VolumeUse(job="db", index=0, volume_id=own.volume_id, name="data", used=3 * 2**20)]
    uses += [
        VolumeUse(job="old", index=i, volume_id=1, name=n, used=1) for i in (2, 10) for n in "abc"
    ]
    for _ in range(2):
        region.run(volume_commands.note_usage, UsageReport(host=host, volumes=uses))
    assert len(region.events("volume.too_large")) == 1
    whole = region.run(views.list_volumes, SYSTEM).items
    assert [(v.state, v.excess) for v in whole] == [("in_use", 2 * 2**20)] + [("unknown", 0)] * 6
    for limit in (1, 2, 4):
        found, after = [], None
        while not found or after:
            page = region.run(
                lambda tx, after=after, limit=limit: views.list_volumes(
                    tx, SYSTEM, after=after, limit=limit
                )
            )
            found, after = found + page.items, page.next
        assert found == whole
