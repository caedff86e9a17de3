"""`after`, with the real store, gate and step on a bare database."""

import pytest
from pydantic import SecretStr

from opentwine.activities import job_commands
from opentwine.activities.dry_runs import plan_job
from opentwine.activities.rollouts import earlier_jobs_are_ready
from opentwine.formats.documents import parse_job
from opentwine.planning import jobs
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import BadInput, Conflict
from opentwine.schemas.messages.rollout import Revert, RolloutInput
from opentwine.schemas.messages.steps import StepCall
from opentwine.sdk.client.jobs import is_done
from opentwine.store.views.jobs import list_jobs
from support.bare_region import BareRegion

BATCH = {"type": "batch"}


class Region(BareRegion):
    def check_queued(self):
        """Runs the waiting step of each rollout that has been signalled, as its workflow would."""
        for (key,) in self.sql(
            "SELECT key FROM outbox JOIN rollouts r ON kind = 'rollout' AND key = r.id::text "
            "WHERE r.state = 'waiting' AND due <= %(now)s",
            now=self.now,
        ):
            self.run_step(earlier_jobs_are_ready, StepCall(kind="rollout", key=key))
        self.settle()

    def command(self, job, command, *arguments):
        self.run(job_commands.run, SYSTEM, job, command, *arguments)

    def running(self, job):
        return [(t.revision, t.generation) for t in self.status(job).tasks if t.state == "running"]

    def outcomes(self, job):
        return self.sql("SELECT revision, state FROM rollouts WHERE job = %(j)s ORDER BY 1", j=job)


@pytest.fixture
def region(database, monkeypatch):
    region = Region(database, monkeypatch)
    region.add_host("a")
    return region


def spec(name, **fields):
    usual = {"command": ["run"], "resources": {"cpu": 1}, "update": {"min_healthy": 0}}
    return parse_job({"name": name, **usual, **fields})


def test_a_chain_starts_one_job_at_a_time_and_says_what_each_waits_for(region):
    region.sick.add("db")
    region.submit("db")
    region.submit("migrate", after=["db"], **BATCH)
    region.apply("web", after=["db", "migrate"], count=2)
    web = region.status("web")
    assert (web.state, web.settled, region.running("web")) == ("waiting", False, [])
    assert web.waiting == "waits for job db to be rolled out; waits for job migrate to succeed"
    assert [
        job.name for job in region.run(list_jobs, SYSTEM, state="waiting", waiting=True).items
    ] == ["migrate", "web"]

    region.sick.clear()
    region.settle()
    region.check_queued()
    assert region.running("migrate") and not region.running("web")
    assert region.status("web").waiting == "waits for job migrate to succeed"

    region.finish("migrate")
    region.check_queued()
    assert len(region.running("web")) == 2 and region.outcomes("web") == [(1, "succeeded")]


@pytest.fixture
def waiting(region):
    """Revision 1 of `web` runs. Revision 2 is smaller, and waits for a new run of `migrate`."""
    region.apply("migrate", **BATCH)
    region.finish("migrate")
    region.apply("web", after=["migrate"], count=2)
    before = region.running("web")
    region.apply("migrate", args=["2"], **BATCH)
    region.apply("web", after=["migrate"], args=["2"], count=1)
    region.check_queued()
    assert len(before) == 2 and region.running("web") == before
    return before


def test_a_failed_job_leaves_the_one_that_follows_it_untouched_until_both_are_retried(
    region, waiting
):
    region.finish("migrate", exit_code=1)
    region.check_queued()
    web = region.status("web")
    assert (web.state, web.revision, web.rollout.revision, web.settled) == ("failed", 1, 2, True)
    assert "did not begin, because job migrate failed" in web.rollout.reason
    assert region.running("web") == waiting

    region.command("migrate", jobs.restart)
    region.apply("web", after=["migrate"], args=["2"], count=1)
    assert region.running("web") == waiting
    region.finish("migrate")
    region.check_queued()
    assert [revision for revision, _ in region.running("web")] == [3]


def test_the_same_spec_follows_the_waiting_rollout_and_the_old_spec_withdraws_it(region, waiting):
    again = region.run(plan_job, SYSTEM, spec("web", after=["migrate"], args=["2"], count=1))
    assert (again.action, again.changes, again.revision) == ("none", [], 2)
    assert region.run(plan_job, SYSTEM, spec("web", after=["migrate"], count=2)).action == "update"
    with pytest.raises(Conflict, match="at revision 2, not 1"):
        region.run(job_commands.apply, job_commands.Origin(SYSTEM), spec("web"), 1)

    region.apply("web", after=["migrate"], count=2)
    region.finish("migrate")
    region.check_queued()
    assert (region.running("web"), region.status("web").state) == (waiting, "running")
    region.apply("web", args=["3"])
    assert region.outcomes("web") == [(1, "succeeded"), (2, "superseded"), (3, "succeeded")]


@pytest.mark.parametrize(
    ("command", "outcome"),
    [(jobs.abort, "failed"), (jobs.stop, "superseded"), (jobs.delete, "superseded")],
)
def test_a_waiting_rollout_that_is_called_off_never_begins(region, waiting, command, outcome):
    region.command("web", command)
    region.finish("migrate")
    region.check_queued()
    assert region.outcomes("web") == [(1, "succeeded"), (2, outcome)]


def test_a_revert_does_not_wait(region, waiting):
    request = RolloutInput(revert=Revert(job="web", to=1))
    region.run(job_commands.submit, job_commands.Origin(SYSTEM), request)
    region.settle()
    assert region.outcomes("web") == [(1, "succeeded"), (2, "superseded"), (3, "succeeded")]


def test_a_secret_that_changes_meanwhile_reaches_the_old_tasks_and_then_the_new(region):
    def set_secret(value):
        region.run(job_commands.set_secrets, SYSTEM, SecretStr("k" * 32), "default", {"s": value})
        region.settle()

    uses = {"secrets": {"s": {"env": "S"}}}
    set_secret("old")
    region.apply("web", **uses)
    region.apply("migrate", **BATCH)
    region.apply("web", after=["migrate"], args=["2"], **uses)
    set_secret("new")
    assert [revision for revision, _ in region.running("web")] == [3]

    region.finish("migrate")
    region.check_queued()
    [(revision, _)] = region.running("web")
    query = (
        "SELECT spec -> 'args', secret_versions FROM revisions WHERE job = 'web' AND number = %(n)s"
    )
    assert region.sql(query, n=revision) == [(["2"], {"s": 2})]


def test_a_canary_still_holds_after_the_wait(region):
    careful = {"count": 3, "update": {"min_healthy": 0, "canary": 1}}
    region.apply("web", **careful)
    region.apply("migrate", **BATCH)
    region.apply("web", after=["migrate"], args=["2"], **careful)
    region.finish("migrate")
    region.check_queued()
    assert region.status("web").state == "canary"
    assert sorted(revision for revision, _ in region.running("web")) == [1, 1, 2]


def test_a_revert_of_the_awaited_job_fails_the_wait_but_not_a_later_one(region):
    region.apply("db")
    region.sick.add("db")
    region.apply("db", args=["2"])
    region.apply("web", after=["db"])
    region.sick.clear()
    region.run(
        job_commands.submit, job_commands.Origin(SYSTEM), RolloutInput(revert=Revert(job="db"))
    )
    region.settle()
    region.check_queued()
    assert region.status("web").rollout.reason == "it did not begin, because job db was reverted"
    with pytest.raises(Conflict, match="has not begun yet: apply it again"):
        region.command("web", jobs.start)

    region.apply("web", after=["db"])
    assert region.status("web").state == "running"


def test_a_new_batch_job_is_not_done_while_it_waits_and_is_done_once_that_has_failed(region):
    region.apply("first", **BATCH)
    region.apply("second", after=["first"], **BATCH)
    assert not is_done(region.status("second"))
    region.finish("first", exit_code=1)
    region.check_queued()
    assert is_done(second := region.status("second")) and second.state == "failed"


@pytest.mark.parametrize("fields", [{"type": "system"}, BATCH | {"schedule": "@daily"}])
def test_a_new_job_of_any_type_has_no_task_while_it_waits(region, fields):
    region.apply("job", after=["db"], **fields)
    region.command("job", jobs.run_on_schedule)
    region.settle()
    assert region.sql("SELECT job FROM attempts") == []
    region.apply("db")
    region.check_queued()
    region.command("job", jobs.run_on_schedule)
    region.settle()
    assert region.running("job")


def test_a_job_that_is_missing_is_a_warning_and_is_waited_for(region):
    plan = region.run(plan_job, SYSTEM, spec("web", after=["db"], **BATCH))
    assert plan.start == [0] and [each.field for each in plan.warnings] == [["after", 0]]
    assert (
        region.run(job_commands.check_apply, SYSTEM, spec("web", after=["db"]), {"db": spec("db")})
        == []
    )

    region.apply("web", after=["db"], **BATCH)
    assert region.status("web").waiting == "waits for job db, which has not been applied"
    region.apply("db")
    region.check_queued()
    assert region.running("web")


def test_a_cycle_is_refused_also_across_applies_unless_the_same_file_breaks_it(region):
    region.apply("a", after=["b"])
    region.apply("b", after=["c"])
    with pytest.raises(BadInput, match=r"is a cycle: (\w waits for ){3}"):
        region.submit("c", after=["a"])
    assert (
        region.run(job_commands.check_apply, SYSTEM, spec("c", after=["a"]), {"a": spec("a")}) == []
    )


def test_a_job_cannot_follow_another_entitlements(region):
    region.entitle("other", share="default")
    region.apply("db", entitlement="other")
    with pytest.raises(BadInput, match="belongs to another entitlement"):
        region.submit("web", after=["db"])


def test_labels_filter_jobs_and_changing_them_restarts_nothing(region):
    region.apply("web", labels={"team": "shop", "tier": "a=b"})
    region.apply("report", labels={"team": "data"}, **BATCH)
    region.finish("report")
    attempts = region.sql("SELECT job, generation FROM attempts ORDER BY 1")
    region.apply("web", labels={"team": "data", "tier": "a=b"})
    region.apply("report", labels={"team": "data", "it's {}": ""}, **BATCH)
    assert region.sql("SELECT job, generation FROM attempts ORDER BY 1") == attempts

    def named(*labels):
        return [job.name for job in region.run(list_jobs, SYSTEM, labels=labels).items]

    assert named("team=data") == ["report", "web"] and named("team=shop") == []
    assert named("team", "tier=a=b") == ["web"] and named("it's {}=") == ["report"]
