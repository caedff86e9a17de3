"""What one host's false reports can and cannot do."""

import itertools

import pytest

from opentwine.activities import heartbeats, maintenance_commands
from opentwine.planning.restores import Claim, is_believed
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.maintenance import MaintenanceSpec
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.store.broker import reported_events
from opentwine.store.shard import restore, strays
from opentwine.store.views.maintenance import maintenance_status

_serials = itertools.count(10**6)


def report(region, host, *jobs, ahead=None, full=True, **fields):
    """The host claims a new task of each job, and sends nothing else from now on."""
    region.hosts = [each for each in region.hosts if each != host]
    generation = int(region.now * 1000) + 10_000
    state = {"index": 7, "generation": generation, "serial": next(_serials), "state": "running"}
    beat = Heartbeat(
        host=host,
        agent_id=host,
        boot_id="1",
        full=full,
        attempts=[state | {"job": job} for job in jobs],
        newest_order=ahead and {"job": "web", "index": 0, "generation": int(ahead * 1000)},
        **fields,
    )
    region.run(heartbeats.record_reports, [beat])
    region.exchange()


def free_hosts(region):
    return region.where("tenants = 0")


def is_paused(region):
    return region.run(restore.status, SYSTEM).paused


def change(region, job, **fields):
    """Returns what the job then waits for."""
    region.apply(job, entitlement="production", args=[str(next(_serials))], **fields)
    return region.status(job).waiting or ""


def test_a_claimed_stray_blocks_neither_other_hosts_jobs_nor_maintenance(region):
    region.apply("web", entitlement="production")
    thief, other, *_ = free_hosts(region)
    report(region, thief, "web")
    assert change(region, "web") == ""
    assert region.status("web").rollout.state == "succeeded"

    wanted = MaintenanceSpec(name="patch", hosts=[thief, other], max_parallel=2)
    region.run(maintenance_commands.apply, SYSTEM, wanted, region.settings)

    def turns():
        return {each.host: each for each in region.run(maintenance_status, SYSTEM, "patch").hosts}

    region.until(lambda: turns()[other].state == "away")
    assert turns()[thief].state == "waiting" and "has no record of" in turns()[thief].reason
    report(region, thief)
    region.until(lambda: "has no record of" not in turns()[thief].reason)
    region.lose_workflows()


def test_a_stray_blocks_its_hosts_own_job_and_after_a_restore_that_jobs_clients(one_database):
    region, uses_db = one_database, {"env": {"DB": "${jobs.db.address}"}}
    region.apply("db", entitlement="staging")
    region.apply("web", entitlement="production", **uses_db)
    (thief,) = region.places("db")
    region.sql("UPDATE attempts SET serial = 0 RETURNING job")
    report(region, thief, "db")
    assert change(region, "web", **uses_db) == ""
    assert "tw stray adopt db" in region.status("db").waiting

    region.run(restore.begin, "restored", certain=False)
    report(region, thief, "db")
    region.run(restore.finish, SYSTEM)
    assert "tw stray adopt db" in change(region, "web", **uses_db)


def test_a_job_that_only_a_stray_has_is_not_started_twice_in_any_database(separate_databases):
    region = separate_databases
    report(region, "host-1", "web")
    assert "tw stray adopt web" in change(region, "web")
    assert region.where("closed != ''") == ["host-1"]
    report(region, "host-1")
    assert not region.where("closed != ''")
    assert "stray" not in change(region, "web")


def test_no_profile_is_switched_under_a_stray(one_database):
    region = one_database
    region.define("tuned", 500)
    region.entitle("production", profile="tuned")
    region.apply("web", entitlement="production")
    (host,) = region.places("web")
    region.sql("UPDATE attempts SET serial = 0 RETURNING job")
    report(region, host, "unknown")
    region.define("tuned", 600)
    region.settle()
    assert (region.knob(host), region.places("web")) == (500, [host])
    assert "has no record of" in region.entitlement("production").switching


def test_a_host_cannot_fill_the_database_with_strays(one_database, monkeypatch):
    region = one_database
    monkeypatch.setattr(strays, "MOST_PER_HOST", 3)
    report(region, "host-1", "a", "b")
    report(region, "host-1", *"abcdef", full=False)
    report(region, "host-2", "z")
    recorded = region.sql("SELECT host, job, index, generation FROM strays ORDER BY 1, 2")
    assert [host for host, *_ in recorded] == ["host-1"] * 3 + ["host-2"]

    descriptions = [
        {"job": job, "index": index, "generation": generation, "spec": {"command": ["run"]}}
        | {"job_fields": {"padding": "x" * size}}
        for (_, job, index, generation), size in zip(recorded, [1, 2**20], strict=False)
    ]
    report(region, "host-1", full=False, descriptions=descriptions)
    assert region.sql("SELECT job FROM strays WHERE description IS NOT NULL") == [("a",)]


def test_a_host_cannot_fill_the_event_log(region, monkeypatch):
    monkeypatch.setattr(reported_events, "MOST_PER_HOUR", 8)

    def count(host):
        return len(region.sql("SELECT id FROM events WHERE host = %(host)s", host=host))

    for number in range(8):
        report(region, "host-1", f"job-{number}")
    limited, others = count("host-1"), count("host-2")
    report(region, "host-1", "more")
    region.add_host("host-1", rack="another")
    report(region, "host-2", "more")
    assert 8 <= limited == count("host-1") <= 9 and count("host-2") > others

    region.sql("UPDATE events SET at = at - 3601 RETURNING id")
    report(region, "host-1", "later")
    assert count("host-1") > limited


def test_one_host_cannot_pause_the_region_and_two_can(region):
    region.apply("web", entitlement="production")
    first, second, *_ = free_hosts(region)
    for _ in range(2):
        report(region, first, ahead=region.now + 10)
    assert not is_paused(region) and len(region.events("host.ahead")) == 1
    report(region, second, ahead=region.now + 10)
    assert is_paused(region)


def test_one_host_is_believed_about_a_command_from_during_an_outage(one_database):
    region = one_database
    region.apply("web", entitlement="production")
    given_at = region.now + 10
    region._ahead += 60
    region.sql("UPDATE listening SET since = %(now)s RETURNING id", now=region.now)
    report(region, "host-4", ahead=given_at)
    assert is_paused(region)


@pytest.mark.parametrize(
    ("given_at", "seen_at", "is_empty", "believed"),
    [
        pytest.param(50, 10, False, True, id="given between the last check-in and the restart"),
        pytest.param(150, 10, False, False, id="given while the database was listening"),
        pytest.param(50, 120, False, False, id="it has checked in since the restart"),
        pytest.param(50, None, False, False, id="it has never checked in"),
        pytest.param(50, None, True, True, id="the database is empty"),
    ],
)
def test_when_one_host_is_believed(given_at, seen_at, is_empty, believed):
    claim = Claim("host", "job", given_at, seen_at)
    assert is_believed(claim, hosts_ahead=1, listening_since=100, is_empty=is_empty) == believed
