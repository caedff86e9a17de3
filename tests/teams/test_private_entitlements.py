"""Jobs that reach across entitlements, in one database and in a database for each."""

import pytest

from opentwine.activities import dry_runs, entitlements, job_commands
from opentwine.formats.documents import parse_job
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import Forbidden
from opentwine.schemas.messages.agent_api import LaunchRequest
from opentwine.schemas.messages.rollout import Revert
from opentwine.schemas.pool import EntitlementSpec
from opentwine.store.directory import homes
from opentwine.store.shard import clients, discovery, launches

STAGING = Caller("id", "sam", "operator", "staging")
PORT = {"ports": {"main": "auto"}}
ADDRESS = {"env": {"REDIS": "${jobs.redis.address}"}}
HEALTHY = {"text": "{{ jobs.redis.healthy }}", "template": True, "on_change": "ignore"}
USES = [
    (ADDRESS, ["env", "REDIS"]),
    ({"args": ["-p", "${jobs.redis.ports.main}"]}, ["args", 1]),
    ({"files": {"list": HEALTHY}}, ["files", "list", "text"]),
    ({"discover": ["other", "redis"]}, ["discover", 1]),
]


def spec(name, entitlement, **fields):
    usual = {"command": ["run"], "resources": {"cpu": 1}, "update": {"min_healthy": 0}}
    return parse_job({"name": name, "entitlement": entitlement, "kind": "job"} | usual | fields)


def apply(tx, caller, job):
    return job_commands.apply(tx, job_commands.Origin(caller), job).warnings


def plan(tx, caller, job):
    return dry_runs.plan_job(tx, caller, job).warnings


WAYS = (job_commands.check_apply, plan, apply)


def make_private(region, private=True):
    wanted = EntitlementSpec(name="production", private=private)
    found = region.run(entitlements.apply_entitlement, SYSTEM, wanted)
    region.exchange()
    return [each.message for each in found.warnings]


def launch_of(region, job):
    (task,) = region.status(job).tasks
    wanted = [{"index": 0, "generation": task.generation}]
    asked = LaunchRequest(host=task.host, agent_id=task.host, job=job, attempts=wanted)
    return next(iter(region.run(launches.launches_for, None, asked)), None)


def test_using_another_entitlement_s_job_is_a_warning_and_is_refused_once_it_is_private(region):
    region.submit("redis", entitlement="production", **PORT)
    for fields, field in USES:
        for way in WAYS:
            (warning,) = region.run(way, SYSTEM, spec("web", "staging", **fields))
            assert warning.field == field
            assert warning.message == "it uses job redis of entitlement production"
    assert make_private(region) == [
        "these jobs of other entitlements use its jobs, and lose them: web"
    ]
    for fields, _ in USES:
        for way in WAYS:
            with pytest.raises(Forbidden, match="redis of another entitlement, which is private"):
                region.run(way, STAGING, spec("web", "staging", **fields))
        assert region.run(apply, SYSTEM, spec("api", "production", **fields)) == []
    with pytest.raises(Forbidden, match="which is private"):
        region.run(job_commands.decide_revert, job_commands.Origin(SYSTEM), Revert(job="web", to=1))


def test_jobs_of_one_file_count_as_applied(region):
    make_private(region)
    together = {"redis": spec("redis", "production")}
    with pytest.raises(Forbidden, match="which is private"):
        region.run(job_commands.check_apply, SYSTEM, spec("web", "staging", **ADDRESS), together)


def test_a_reference_made_before_the_private_job_existed_never_resolves(separate_databases):
    region = separate_databases
    make_private(region)
    region.submit("web", entitlement="staging", **ADDRESS)
    region.apply("redis", entitlement="production")
    assert not region.places("web")
    assert "job redis, whose entitlement is private" in region.status("web").waiting
    make_private(region, False)
    region.settle()
    assert launch_of(region, "web").jobs["redis"].address


def test_running_clients_lose_the_addresses_and_are_not_restarted(region):
    for host in region.hosts:
        region.add_host(host, features=["reload"])
    region.submit("redis", entitlement="production", **PORT)
    region.submit("web", entitlement="staging", **ADDRESS)
    region.submit("proxy", entitlement="staging", files={"list": HEALTHY})
    region.apply("api", entitlement="production", discover=["redis"])

    def seen_on_host_of(job):
        (host,) = region.places(job)
        askers = region.run(discovery.discoverable, [host])[host]
        return region.run(discovery.endpoints_of, ["redis"])[0].seen_by(askers["redis"]).endpoints

    def outdated_clients():
        return region.run(lambda tx: clients.clients_of(homes.of_job(tx, "redis"), "redis"))

    assert seen_on_host_of("web") and launch_of(region, "proxy").healthy["redis"]
    before = region.sql("SELECT job, generation FROM tasks ORDER BY 1")
    make_private(region)
    region.settle()
    assert not seen_on_host_of("web") and seen_on_host_of("api")
    assert launch_of(region, "web") is None
    assert launch_of(region, "proxy").healthy == {"redis": []}
    assert region.sql("SELECT job, generation FROM tasks ORDER BY 1") == before
    # The proxy's empty list must not delay the stops of redis.
    region.sql("""UPDATE attempts SET loaded = '{"healthy/redis": "empty"}' RETURNING job""")
    assert outdated_clients() == {"proxy": 0}
    make_private(region, False)
    assert outdated_clients() == {"proxy": 1}


def test_a_move_is_a_warning_and_no_job_leaves_a_private_entitlement(one_database):
    region = one_database
    region.apply("web", entitlement="staging")
    make_private(region)
    for way in WAYS:
        (warning,) = region.run(way, SYSTEM, spec("web", "production"))
        assert warning.message == "this moves it to entitlement production from entitlement staging"

    def revert():
        request = Revert(job="web", to=1)
        return region.run(job_commands.decide_revert, job_commands.Origin(SYSTEM), request).result

    # Until the move has succeeded, it can be undone.
    assert "this moves it to entitlement staging" in revert().note
    region.settle()
    with pytest.raises(Forbidden, match="from entitlement production, which is private"):
        revert()
    for way in WAYS:
        with pytest.raises(Forbidden, match="from entitlement production, which is private"):
            region.run(way, SYSTEM, spec("web", "staging"))


def test_a_private_entitlement_s_job_and_its_kept_volumes_cannot_be_taken_over(region):
    make_private(region)
    data = {"volumes": {"data": {"path": "/data", "movable": True}}}
    region.apply("db", entitlement="production", **data)
    for deleted in (False, True):
        if deleted:
            region.run(job_commands.run, SYSTEM, "db", commands.delete)
            region.settle()
        for way in WAYS:
            with pytest.raises(Forbidden, match="which is private"):
                region.run(way, SYSTEM, spec("db", "staging", **data))


def test_a_deleted_job_s_name_is_not_taken_from_under_the_jobs_that_use_it(region):
    region.submit("redis", entitlement="production")
    region.apply("api", entitlement="production", discover=["redis"])
    region.run(job_commands.run, SYSTEM, "redis", commands.delete)
    region.settle()
    (warning,) = region.run(plan, SYSTEM, spec("redis", "staging"))
    assert "still used by api of entitlement production" in warning.message
    make_private(region)
    for way in WAYS:
        with pytest.raises(
            Forbidden, match="used by jobs of another entitlement, which is private"
        ):
            region.run(way, STAGING, spec("redis", "staging"))
    region.submit("api", entitlement="production")
    assert region.run(apply, STAGING, spec("redis", "staging")) == []
