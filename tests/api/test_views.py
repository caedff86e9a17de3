"""What the views make of rows that are hard to catch in a running region."""

import pytest

from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import NotFound
from opentwine.store.views import events, jobs
from support.tables import table_named

RUNS = {"host": "up", "generation": 1, "attached": True, "serving": True}
ENDED = {"generation": 1}


@pytest.fixture(scope="module")
def database(new_database):
    from opentwine.store.db import Database

    with new_database() as url:
        opened = Database(url)
        yield opened
        opened.close()


@pytest.fixture
def tx(database):
    with database.transaction() as transaction, transaction.dry_run():
        for name, kind, state in [
            ("up", "real", "healthy"),
            ("gone", "real", "lost"),
            ("paper", "inventory", "healthy"),
        ]:
            transaction.insert(table_named("hosts"), [{"name": name, "kind": kind, "state": state}])
        yield transaction


def add_job(tx, task=None, attempt=None, **job):
    tx.insert(
        table_named("jobs"),
        [{"name": "j", "entitlement": "default", "revision": 1, "count": 1, **job}],
    )
    slot = {"job": "j", "index": 0}
    if task is not None:
        tx.insert(table_named("tasks"), [slot | task])
    if attempt is not None:
        tx.insert(
            table_named("attempts"),
            [slot | {"generation": 1, "host": task.get("host", "up"), **attempt}],
        )


@pytest.mark.parametrize(
    ("task", "attempt", "state", "healthy", "job_state"),
    [
        (RUNS, {"state": "running", "healthy": True}, "running", True, "running"),
        (RUNS, {"state": "running"}, "running", False, "degraded"),
        (RUNS, {"state": "preparing"}, "starting", False, "degraded"),
        (RUNS, {"state": "backoff"}, "restarting", False, "degraded"),
        (RUNS | {"serving": False}, {"state": "running", "healthy": True}, "stopping", False, None),
        (RUNS | {"serving": False}, {"state": "exited"}, "stopped", False, "degraded"),
        (RUNS | {"host": "gone"}, {"state": "running", "healthy": True}, "lost", False, "degraded"),
        (RUNS | {"host": "paper"}, None, "placed", False, "running"),
        ({}, None, "pending", False, "degraded"),
        (ENDED, {"state": "running", "host": "gone", "pid": 7}, "pending", False, "degraded"),
    ],
)
def test_a_services_states(tx, task, attempt, state, healthy, job_state):
    add_job(tx, task, attempt)
    status = jobs.job_status(tx, SYSTEM, "j")
    assert [(each.state, each.healthy) for each in status.tasks] == [(state, healthy)]
    assert status.task_states == {state: 1}
    assert status.state == (job_state or "degraded")
    assert status.tasks[0].pid is None
    assert [job.name for job in jobs.list_jobs(tx, SYSTEM, state=status.state).items] == ["j"]
    assert jobs.list_jobs(tx, SYSTEM, state="canary").items == []


@pytest.mark.parametrize(("outcome", "code"), [("succeeded", 0), ("failed", 3)])
def test_a_finished_batch_task_keeps_its_host_and_exit_code(tx, outcome, code):
    add_job(tx, ENDED | {"outcome": outcome}, {"state": "exited", "exit_code": code}, type="batch")
    status = jobs.job_status(tx, SYSTEM, "j")
    assert status.state == outcome
    assert [(t.state, t.host, t.exit_code) for t in status.tasks] == [(outcome, "up", code)]


@pytest.mark.parametrize(("goal", "listed"), [("run", []), ("stop", ["stopped"])])
def test_a_retired_slot_is_listed_only_while_its_job_is_stopped(tx, goal, listed):
    add_job(tx, {"role": "retired", "host": "up"}, goal=goal)
    assert [task.state for task in jobs.job_status(tx, SYSTEM, "j").tasks] == listed


@pytest.mark.parametrize(("kept", "listed"), [({"role": "retired"}, ["deleted"]), (None, [])])
def test_a_deleted_job_is_listed_on_request_while_it_keeps_a_volume(tx, kept, listed):
    add_job(tx, kept, goal="delete", gone=True)
    assert jobs.list_jobs(tx, SYSTEM).items == []
    assert [job.state for job in jobs.list_jobs(tx, SYSTEM, deleted=True).items] == listed
    with pytest.raises(NotFound):
        jobs.job_status(tx, SYSTEM, "j")


@pytest.mark.parametrize(("own", "shown"), [("no room", "no room"), ("", "the leader is busy")])
def test_a_pending_task_shows_its_reservation_and_why_it_waits(tx, own, shown):
    add_job(tx, {}, gate_reason="the leader is busy")
    start = {"job": "j", "number": 4, "index": 0, "kind": "start", "cause": "scale"}
    tx.insert(table_named("operations"), [start | {"to_host": "up", "reason": own}])
    status = jobs.job_status(tx, SYSTEM, "j")
    assert [(op.id, op.reason) for op in status.operations] == [("j.4", shown)]
    assert (status.tasks[0].host, status.tasks[0].reason, status.settled) == ("up", shown, False)


def test_a_cut_request_is_served_whole_by_its_sequence(tx):
    add_job(tx)
    tx.insert(table_named("whole_requests"), [{"job": "j", "sequence": 9, "body": "{}"}])
    controller = Caller("1", "c", "controller", "default")
    assert jobs.task_control_request(tx, controller, "j", 9) == "{}"
    with pytest.raises(NotFound):
        jobs.task_control_request(tx, controller, "j", 8)


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({"kind": "job"}, ["100% done"]),
        ({"kind": "job.scaled"}, ["100% done"]),
        ({"text": "%"}, ["100% done"]),
        ({"text": "DONE"}, ["all done", "100% done"]),
        ({"text": "' OR ''='"}, []),
    ],
)
def test_events_are_searched_by_plain_text_and_by_the_start_of_their_kind(tx, filters, found):
    rows = [("job.scaled", "100% done"), ("jobless", "all done")]
    tx.insert(table_named("events"), [{"kind": kind, "message": message} for kind, message in rows])
    assert [event.message for event in events.list_events(tx, SYSTEM, **filters).items] == found
