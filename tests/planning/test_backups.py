"""When backups are due and overdue, which are kept, and what a file may say about them."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from opentwine.formats.documents import read_documents
from opentwine.planning.records import VolumeWork
from opentwine.planning.volumes.backups import History, expired, keep_schedule
from opentwine.schemas.errors import BadInput
from support.world import World


def at(day, hour, minute=0):
    return datetime(2030, 1, day, hour, minute, tzinfo=UTC).timestamp()


def nightly_job(now):
    world = World(hosts=1)
    world.now = at(1, 12)
    backup = {"schedule": "0 2 * * *", "keep": 2}
    job = world.apply(volumes={"data": {"path": "/data", "backup": backup}, "tmp": {"path": "/t"}})
    world.run()
    state = job.state.draft()
    state.now = now
    return state


GOOD = History(last=at(2, 2), last_good=at(2, 2))
FAILED = History(last=at(3, 2), last_good=at(2, 2), trying_since=at(3, 2), error="no route")
FAULT = "the last backup of task 0 failed: no route"
CASES = {
    "a new volume waits for its first time": (at(2, 1, 30), None, False, at(2, 8), ""),
    "the first backup begins on time": (at(2, 2), None, True, at(2, 8), ""),
    "a backup is not repeated": (at(2, 2, 1), GOOD, False, at(3, 8), ""),
    "a long stop is made up for once, with time to do it": (at(6, 4), GOOD, True, at(6, 10), ""),
    "a failure shows at once": (at(3, 3), FAILED, False, at(3, 8), FAULT),
    "another try does not put the deadline off": (at(4, 2), FAILED, True, at(3, 8), FAULT),
}


@pytest.mark.parametrize(("now", "history", "begins", "by", "fault"), CASES.values(), ids=CASES)
def test_the_schedule(now, history, begins, by, fault):
    state, histories = nightly_job(now), {0: history} if history else {}
    for _ in range(2):
        wait = keep_schedule(state, histories, "/repository")
    assert [work.volumes for work in state.volume_work] == [["data"]] * begins
    assert (state.job.backup_deadline, state.job.backup_fault) == (by, fault)
    assert wait == (1800 if now == at(2, 1, 30) else 3600)


def test_a_scheduled_backup_on_an_agent_of_the_first_release_fails_at_once_and_says_why():
    state = nightly_job(at(2, 2))
    state.hosts = {name: replace(host, features=frozenset()) for name, host in state.hosts.items()}
    keep_schedule(state, {}, "/repository")
    ((kind, message),) = [(event.kind, event.message) for event in state.events]
    assert kind == "backup.failed" and "a current agent, and restic" in message
    assert not state.open_work()


def test_a_stopped_job_has_no_schedule_and_a_missing_repository_shows_at_once():
    state = nightly_job(at(9, 9))
    keep_schedule(state, {}, None)
    assert "has no repository" in state.job.backup_fault
    state.job.goal = "stop"
    assert keep_schedule(state, {0: GOOD}, "/repository") is None
    assert (state.volume_work, state.job.backup_fault) == ([], "")


def test_only_this_tasks_oldest_backups_expire_and_none_that_is_being_restored():
    def backup(name, index=0, repository="/here"):
        return VolumeWork(0, index, "backup", "", "", 0, 0, 0, snapshot=name, repository=repository)

    others = [backup("of another task", index=1), backup("elsewhere", repository="/there")]
    backups = [*map(backup, "abcde"), *others]
    found = expired(nightly_job(0).spec, backups[0], backups, being_restored=["d"])
    assert [each.snapshot for each in found] == ["c", "e"]


@pytest.mark.parametrize(
    ("backups", "message"),
    [
        ("{repository: bucket, secrets: {RESTIC_PASSWORD: p}}", "is not a restic repository"),
        ("{repository: /backups}", "needs RESTIC_PASSWORD"),
        (
            "{repository: 'rest:https://a:b@c/', secrets: {RESTIC_PASSWORD: p}}",
            "contains a password",
        ),
    ],
)
def test_a_repository_that_cannot_work_is_refused(backups, message):
    with pytest.raises(BadInput, match=message):
        read_documents(f"kind: entitlement\nname: shop\nbackups: {backups}".encode(), "shop.yaml")
