"""What the views say of tasks, jobs and hosts is true."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from pydantic import SecretStr

from opentwine.activities import heartbeats, job_commands, job_control, maintenance_commands
from opentwine.formats.documents import parse_job
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.cron import next_run
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.schemas.messages.job_control import Results, RoundInput
from opentwine.schemas.messages.live import LiveHost
from opentwine.schemas.views.maintenance import DrainHosts
from opentwine.store.broker import health
from opentwine.store.views import autoscaling, events, hosts, jobs, tasks, work
from opentwine.web.api.live import with_live_data
from support.bare_region import BareRegion
from support.pool_region import PoolRegion
from support.waiting import wait_until


@pytest.fixture
def region(database, monkeypatch):
    made = BareRegion(database, monkeypatch)
    made.entitle("default")
    made.add_host("a")
    return made


def report(region, job, serial, **fields):
    generation = fields.pop("generation", region.status(job).tasks[0].generation)
    attempt = {"job": job, "index": 0, "generation": generation, "serial": 1000 + serial}
    beat = Heartbeat(host="a", agent_id="a", boot_id="1", attempts=[attempt | fields])
    region.run(heartbeats.record_reports, [beat])


def run_round(region, job, **results):
    given = RoundInput(job=job, results=Results(**results))
    if job_control.round_for(region.database, region.settings, given).allocate:
        job_control.allocate_for(region.database, region.settings, region._fleet, given)
        job_control.round_for(region.database, region.settings, given)


def test_tasks_on_a_silent_host_count_as_down_and_their_job_waits(region):
    region.apply("web", count=2)
    region.run(health.set_state, ["a"], "suspect", "a test says so")
    run_round(region, "web")
    status = region.status("web")
    assert (status.state, status.healthy, status.up, status.wanted) == ("degraded", 0, 0, 2)
    assert [(task.healthy, task.condition) for task in status.tasks] == [(False, "silent")] * 2
    assert status.waiting.startswith("tasks 0, 1: no answer from a")
    assert [(t.healthy, t.tasks) for t in region.run(jobs.job_totals, SYSTEM)] == [(0, 2)]
    assert region.run(tasks.list_tasks, SYSTEM, "web", state="unhealthy", count=True).total == 2


@pytest.mark.parametrize("times", [{"uptime": 2, "last_run_seconds": 8}, {}], ids=["new", "0.1.0"])
def test_a_crash_loop_is_named_and_a_task_is_up_since_its_last_start(region, times):
    region.apply("web")
    region.sql("UPDATE attempts SET started_at = started_at - 190 RETURNING 1")
    for restarts in (1, 2):
        report(
            region,
            "web",
            restarts,
            state="running",
            healthy=True,
            restarts=restarts,
            exit_code=3,
            **times,
        )
    status = region.status("web")
    (task,) = status.tasks
    assert region.now - task.started_at.timestamp() < 60
    assert (status.state, status.tally) == ("degraded", "1/1 healthy, 1 in a crash loop")
    assert task.reason.startswith("It is in a crash loop")
    assert task.reason.endswith("It exited with code 3.")
    region.sql("UPDATE attempts SET run_started_at = run_started_at - 700 RETURNING 1")
    assert region.status("web").tasks[0].condition == "healthy"


def test_crashes_that_are_far_apart_are_no_loop(region):
    region.apply("web")
    for restarts in (1, 2, 3):
        times = {"uptime": 1, "last_run_seconds": 86_400}
        report(region, "web", restarts, state="running", healthy=True, restarts=restarts, **times)
    assert region.status("web").state == "running"


def test_a_slot_whose_newer_attempt_is_a_stray_is_running_and_not_yet_adopted(region):
    region.apply("web")
    newer = region.status("web").tasks[0].generation + 5
    report(region, "web", 1, state="exited")
    report(region, "web", 2, state="running", healthy=True, pid=77, generation=newer)
    (task,) = region.status("web").tasks
    assert (task.state, task.condition, task.host, task.pid) == ("running", "not_adopted", "a", 77)
    assert "not yet adopted" in task.reason


@pytest.mark.parametrize("reported", [True, False], ids=["in a heartbeat", "in its reply"])
def test_a_start_that_a_host_refuses_shows_its_error_and_times_out(region, reported):
    region.submit("web", update={"progress_deadline": "60s"})
    run_round(region, "web")
    region.hosts.clear()
    if reported:
        report(region, "web", 1, state="preparing", cannot_start=True, reason="The disk is full.")
    refusal = {} if reported else {"unreached": ["a"], "refusals": {"a": "The disk is full."}}
    run_round(region, "web", **refusal)
    status = region.status("web")
    assert (status.tasks[0].condition, status.state) == ("cannot_start", "deploying")
    assert "The disk is full." in status.waiting
    region.wait(120)
    region.hear("a")
    run_round(region, "web")
    rollout = region.status("web").rollout
    assert (rollout.state, rollout.failed_task) == ("failed", 0)
    assert "The disk is full." in rollout.reason


def test_a_command_that_does_not_reach_its_host_says_so_and_fails_nothing(region):
    region.submit("web", update={"progress_deadline": "60s"})
    run_round(region, "web")
    region.hosts.clear()
    for _ in range(2):
        run_round(region, "web", unreached=["a"], silences={"a": "is not answering: no worker"})
        region.wait(120)
        region.hear("a")
    status = region.status("web")
    assert status.state == "deploying"
    assert status.waiting == "task 0: the agent on a is not answering: no worker"


def test_a_planner_that_raises_shows_in_the_jobs_status_until_it_works(region, monkeypatch):
    region.submit("web")
    with monkeypatch.context() as patch:
        patch.setattr(job_control, "run_round", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_round(region, "web")
    assert "ZeroDivisionError: division by zero" in region.status("web").waiting
    assert list(region.run(work.failing_workflows, SYSTEM, 5)) == ["job/web"]
    region.settle()
    assert (region.status("web").waiting, region.run(work.failing_workflows, SYSTEM, 5)) == ("", {})


def test_a_batch_job_shows_its_outcomes_and_tries_and_a_cron_job_its_next_run(region):
    region.apply("once", type="batch", count=2, retries=2)
    for _ in range(3):
        region.finish("once", exit_code=1)
        region.wait(10)
        region.settle()
    status = region.status("once")
    assert (status.tally, status.wanted) == ("2 failed", 0)
    assert [task.tries for task in status.tasks] == [3, 3]
    region.apply("nightly", type="batch", schedule="30 2 * * *")
    status = region.status("nightly")
    assert (status.schedule, f"{status.next_run:%H:%M}") == ("30 2 * * *", "02:30")
    assert 0 < status.next_run.timestamp() - region.now <= 86_400
    region.run(job_commands.run, SYSTEM, "nightly", commands.pause)
    assert region.status("nightly").next_run is None


@pytest.mark.parametrize(
    ("schedule", "due"),
    [
        ("*/15 * * * *", "2027-01-01 12:15"),
        ("@daily", "2027-01-02 00:00"),
        ("0 0 15 * mon", "2027-01-04 00:00"),
        ("0 0 29 2 *", "2028-02-29 00:00"),
    ],
)
def test_the_next_run_of_a_schedule(schedule, due):
    assert f"{next_run(schedule, datetime(2027, 1, 1, 12, tzinfo=UTC)):%Y-%m-%d %H:%M}" == due


def test_an_approval_in_a_paused_job_is_shown_as_approved_and_waiting(region):
    region.apply("web")
    region.run(job_commands.run, SYSTEM, "web", commands.pause)
    region.apply("web", env={"V": "2"})
    region.run(job_commands.run, SYSTEM, "web", commands.approve)
    (op,) = region.status("web").operations
    assert op.approved
    assert op.reason.startswith("approved by an operator, and waiting; the job is paused")


def test_a_secret_that_is_set_while_a_new_job_is_submitted_reaches_that_job(region):
    key = SecretStr("k" * 32)
    region.run(job_commands.set_secrets, SYSTEM, key, "default", {"pw": "old"})
    spec = parse_job({"name": "web", "command": ["run"], "secrets": {"pw": {"env": "PW"}}})
    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND "
    with ThreadPoolExecutor(1) as thread, region.database.transaction() as tx:
        job_commands.apply(tx, job_commands.Origin(SYSTEM), spec)
        setting = thread.submit(
            region.run, job_commands.set_secrets, SYSTEM, key, "default", {"pw": "new"}
        )
        wait_until(lambda: setting.done() or region.sql(waiting + "wait_event_type = 'Lock'"))
    assert [each.job for each in setting.result()] == ["web"]
    latest = region.sql("SELECT secret_versions FROM revisions ORDER BY number DESC LIMIT 1")
    assert latest == [({"pw": 2},)]


def test_a_days_chart_of_ten_minutes_shows_a_drop_and_draws_no_rise_early(region):
    region.apply("web", autoscale={"min": 1, "max": 9, "metric": "cpu", "target": "50%"})
    now = region.now
    region.sql(
        "INSERT INTO scaling_points (job, at, count, lasting) SELECT 'web', %(now)s - ago, "
        "CASE WHEN ago BETWEEN 150 AND 450 THEN 2 ELSE 8 END, true "
        "FROM generate_series(0, 600, 10) ago RETURNING 1",
        now=now,
    )
    chart = region.run(autoscaling.scaling_chart, SYSTEM, "web", 86_400)
    low = [round(now - point.at.timestamp()) for point in chart.past if point.count == 2]
    assert (max(low), min(low)) == (450, 150)


def test_health_and_drain_state_are_two_facts_and_a_drain_has_its_own_age(
    database, monkeypatch, tmp_path
):
    region = PoolRegion(database, monkeypatch, tmp_path)
    region.add_hosts(2)
    region.pass_time(1000)
    region.run(maintenance_commands.drain, SYSTEM, DrainHosts(hosts=["host-1"]), region.settings)
    region.until(lambda: region.host("host-1").drain == "drained")
    host = region.host("host-1")
    assert (
        region.now - host.state_since.timestamp() < 60 < region.now - host.health_since.timestamp()
    )
    live = LiveHost(age=0, usage=region.usage()["host-1"])
    assert with_live_data(host, live).usage is not None
    region.run(health.set_state, ["host-1"], "suspect", "a test says so")
    host = with_live_data(region.host("host-1"), live)
    assert (host.state, host.health, host.drain, host.usage) == (
        "drained",
        "suspect",
        "drained",
        None,
    )
    for given in (
        {"state": "suspect"},
        {"state": "drained"},
        {"health": "suspect"},
        {"drain": "drained"},
    ):
        assert [each.name for each in region.run(hosts.list_hosts, SYSTEM, **given).items] == [
            "host-1"
        ]
    log = region.run(events.list_events, SYSTEM, host="host-1", kind="maintenance.drain").items
    assert [each.message for each in log] == ["asked to drain host-1 as maintenance drain-1"]


def test_a_loan_is_one_event_for_an_operator_and_one_for_each_party(
    database, monkeypatch, tmp_path
):
    region = PoolRegion(database, monkeypatch, tmp_path)
    region.add_hosts(1)
    region.entitle("lender", lend={})
    region.entitle("borrower", opportunistic=True)
    region.apply("own", entitlement="lender")
    region.apply("own", entitlement="lender", count=0)
    region.apply("guest", entitlement="borrower")
    region.until(lambda: region.places("guest"))
    for party in (None, "lender", "borrower"):
        found = region.run(events.list_events, SYSTEM, kind="loan.began", entitlement=party)
        assert len(found.items) == 1
