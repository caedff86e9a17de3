"""Recording specs, and planning them, on a bare database."""

import pytest

from opentwine.activities import job_commands, job_control
from opentwine.activities.dry_runs import plan_job
from opentwine.formats.documents import parse_job
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict, NotFound
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.messages.rollout import Revert, RolloutInput
from opentwine.store.shard import jobs
from support.bare_region import BareRegion

VOLUME = {"volumes": {"data": {"path": "/data"}}}


@pytest.fixture
def region(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    region.add_host("a")
    region.add_host("b")
    return region


def document(**fields):
    usual = {"command": ["run"], "resources": {"cpu": 1}, "update": {"min_healthy": 0}}
    return {"kind": "job", "name": "job", "count": 2, **usual, **fields}


def submit(region, **fields):
    return region.run(
        job_commands.apply, job_commands.Origin(SYSTEM), parse_job(document(**fields))
    )


def attempts(region):
    return region.sql("SELECT index, generation FROM attempts ORDER BY generation")


def test_a_default_that_a_new_release_adds_restarts_nothing(region):
    region.apply("job", count=2)
    before = attempts(region)
    region.sql("UPDATE revisions SET spec = spec - 'logs' #- '{stop,delay}' RETURNING number")
    assert not submit(region).changed
    region.apply("job", count=3)
    assert attempts(region)[:-1] == before


def test_a_plan_says_that_a_full_quota_means_an_update_in_place_and_changes_nothing(region):
    region.entitle("default", quota={"cpu": 2})
    region.apply("job", count=2)
    tables = ("jobs", "revisions", "tasks", "operations", "placements", "hosts", "events")
    before = [region.sql(f"SELECT * FROM {table}") for table in tables]
    spec = parse_job(document(env={"V": "2"}, update={"max_surge": 1, "max_unavailable": 1}))
    plan = region.run(plan_job, SYSTEM, spec)
    assert (plan.restart, plan.start, plan.fits) == ([0, 1], [], True)
    assert "updated in place" in plan.notes[0]
    assert "short by 1 core" in plan.notes[0]
    assert [region.sql(f"SELECT * FROM {table}") for table in tables] == before


def test_a_repeated_submission_does_not_undo_a_later_one(region):
    first = job_commands.Origin(SYSTEM, "rollout/default/first")
    request = RolloutInput(spec=document(env={"V": "1"}))
    answer = region.run(job_commands.submit, first, request)
    submit(region, env={"V": "2"})
    assert region.run(job_commands.submit, first, request) == answer
    assert region.status("job").revision == 2


def test_the_page_does_not_offer_to_revert_to_a_revision_that_has_failed_since(region):
    region.apply("job", count=2, env={"V": "1"})
    region.apply("job", count=2, env={"V": "2"})
    region.run(job_commands.run, SYSTEM, "job", job_rules.scale, 1)
    region.submit("job", count=2, env={"V": "2"})
    region.run(job_commands.run, SYSTEM, "job", job_rules.abort)
    region.apply("job", count=2, env={"V": "3"})
    assert region.run(jobs.last_rolled_out, "job", region.status("job").revision) == 1


def test_a_revert_keeps_a_count_that_was_set_by_hand(region):
    region.apply("job", count=2, env={"V": "1"})
    region.apply("job", count=2, env={"V": "2"})
    region.run(job_commands.run, SYSTEM, "job", job_rules.scale, 4)
    region.run(
        job_commands.submit, job_commands.Origin(SYSTEM), RolloutInput(revert=Revert(job="job"))
    )
    region.settle()
    status = region.status("job")
    assert (status.revision, status.count, status.healthy) == (3, 4, 4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "has data in the volume data"),
        ({"entitlement": "other", **VOLUME}, "not movable"),
        ({"type": "batch", **VOLUME}, "delete it first with --volumes"),
    ],
)
def test_a_spec_that_would_strand_data_is_refused(region, fields, cause):
    region.entitle("other")
    region.apply("job", count=2, **VOLUME)
    with pytest.raises(Conflict, match=cause):
        submit(region, **fields)


def test_a_deleted_job_takes_only_commands_that_delete_its_volumes(region):
    region.apply("job", **VOLUME)
    region.run(job_commands.run, SYSTEM, "job", job_rules.delete)
    region.settle()
    region.sql("DELETE FROM cleanups RETURNING job")
    region.settle()
    for command, *arguments in [(job_rules.delete,), (job_rules.replace, 0), (job_rules.start,)]:
        with pytest.raises(NotFound, match="there is no job job"):
            region.run(job_commands.run, SYSTEM, "job", command, *arguments)
    region.run(lambda tx: job_commands.run(tx, SYSTEM, "job", job_rules.delete, volumes=True))
    assert region.sql("SELECT delete_volumes FROM jobs") == [(True,)]


def test_a_deleted_jobs_volumes_wait_for_a_job_of_its_name(region):
    region.apply("job", count=2, **VOLUME)
    volumes = "SELECT index, host, volume_id FROM placements ORDER BY index"
    before = region.sql(volumes)
    region.run(job_commands.run, SYSTEM, "job", job_rules.delete)
    region.settle()
    # As the hosts would, once they have cleared the attempts away.
    assert region.sql("DELETE FROM cleanups RETURNING delete_volume") == [(None,), (None,)]
    region.settle()
    assert region.sql("SELECT gone FROM jobs") == [(True,)]
    region.apply("job", count=2, **VOLUME)
    assert (region.sql(volumes), region.status("job").healthy) == (before, 2)


def test_a_long_request_is_cut_and_can_be_had_whole(region):
    region.add_host("huge", cpu_milli=10**7, memory=2**50)
    fields = {"count": 2100, "controller": {"name": "c"}}
    submit(region, **fields)
    given = RoundInput(job="job")
    job_control.round_for(region.database, region.settings, given)
    job_control.allocate_for(region.database, region.settings, job_control.FleetCache(), given)
    job_control.round_for(region.database, region.settings, given)
    submit(region, env={"V": "2"}, **fields)
    request = job_control.round_for(region.database, region.settings, given).offer.request
    assert (len(request.pending), len(request.tasks)) == (2000, 2000)
    assert request.more == f"/api/v1/jobs/job/task-control?sequence={request.sequence}"
    whole = region.run(jobs.whole_request, request)
    assert (len(whole.pending), len(whole.tasks), whole.more) == (2100, 2100, None)


def test_a_job_that_is_stopped_in_mid_rollout_takes_it_up_when_it_starts(region):
    region.apply("job", count=2, env={"V": "1"})
    region.apply("job", count=2, env={"V": "2"}, update={"canary": 1, "min_healthy": 0})
    region.run(job_commands.run, SYSTEM, "job", job_rules.stop)
    region.run(job_commands.run, SYSTEM, "job", job_rules.start)
    region.settle()
    assert region.status("job").state == "canary"
    region.run(job_commands.run, SYSTEM, "job", job_rules.promote)
    region.settle()
    assert [task.revision for task in region.status("job").tasks] == [2, 2]


def test_with_no_budget_and_no_room_to_surge_a_rollout_waits_and_says_why(region):
    region.entitle("default", quota={"cpu": 1})
    region.apply("job", count=1)
    change = {"count": 1, "env": {"V": "2"}, "update": {"max_surge": 1, "max_unavailable": 0}}
    plan = region.run(plan_job, SYSTEM, parse_job(document(**change)))
    assert not plan.fits and "short by 1 core" in plan.reason
    region.apply("job", **change)
    status = region.status("job")
    assert (status.healthy, status.rollout.state) == (1, "running")
    assert "short by 1 core" in status.waiting
