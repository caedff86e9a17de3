"""Strays and the pause after a restore, on a bare database. tests/e2e has the real restores."""

import pytest

from opentwine.activities import adoption, heartbeats, job_commands, job_control, retirement
from opentwine.activities import maintenance_commands as commands
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import BadInput, Conflict
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.views.maintenance import DrainHosts
from opentwine.schemas.views.recovery import StrayChoice
from opentwine.store.broker import health
from opentwine.store.shard import discovery, restore, strays
from opentwine.store.views.maintenance import maintenance_status
from support.bare_region import BareRegion

TASK = {"command": ["run"], "resources": {"cpu": 1}}


@pytest.fixture
def region(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    region.add_host("a")
    region.add_host("b")
    return region


def report(region, host, *running, later=1, job="job", **spec):
    """The host runs just these indexes, as attempts that the database has never made."""
    region.serial = getattr(region, "serial", 10**6) + 1
    region.epoch = getattr(region, "epoch", int(region.now * 1000))
    names = [{"job": job, "index": i, "generation": region.epoch + later} for i in running]
    state = {"serial": region.serial, "state": "running", "healthy": True}
    beat = Heartbeat(
        host=host,
        agent_id=host,
        boot_id="1",
        full=True,
        attempts=[name | state for name in names],
        descriptions=[name | {"spec": TASK | spec} for name in names],
    )
    return region.run(heartbeats.record_reports, [beat])[host, host]


def adopt(region, **choice):
    return region.run(adoption.adopt, SYSTEM, StrayChoice(**choice or {"all": True}), 3600)


def one_round(region, job="job"):
    return job_control.round_for(region.database, region.settings, RoundInput(job=job))


def slots(region):
    return region.sql("SELECT index, host, generation FROM tasks ORDER BY index")


def test_tasks_that_a_surge_gave_other_indexes_take_the_old_ones_places(region):
    region.apply("job", count=2)
    report(region, "a", 2, env={"V": "2"})
    report(region, "b", 3, env={"V": "2"})
    adopt(region)
    adopted = slots(region)
    result = one_round(region)
    assert not (result.starts or result.stops or result.allocate) and slots(region) == adopted
    status = region.status("job")
    assert (status.count, status.revision, [t.index for t in status.tasks]) == (2, 2, [2, 3])
    assert region.sql("SELECT sum(cpu_used) FROM hosts") == [(2000,)]


def test_a_stray_holds_its_job_and_its_host_until_it_is_gone(region):
    report(region, "a", 0)
    region.submit("job")
    assert not one_round(region).allocate
    assert "tw stray adopt job" in region.status("job").waiting
    assert region.sql("SELECT name FROM hosts WHERE closed != ''") == [("a",)]
    report(region, "a")
    assert one_round(region).allocate
    assert not region.sql("SELECT name FROM hosts WHERE closed != ''")


def test_of_two_strays_in_a_slot_the_older_can_only_be_stopped(region):
    report(region, "a", 0)
    report(region, "b", 0, later=2)
    with pytest.raises(Conflict, match="can only be stopped"):
        adopt(region, host="a")
    assert adopt(region).undecided == 1
    assert not report(region, "a", 0).tear_down
    region.run(strays.stop, SYSTEM, StrayChoice(all=True))
    assert [each.generation for each in report(region, "a", 0).tear_down] == [region.epoch + 1]
    assert not report(region, "b", 0, later=2).tear_down


def test_an_adoption_that_cannot_be_whole_changes_nothing(region):
    region.entitle("default", quota={"cpu": 1})
    report(region, "a", 0, 1)
    with pytest.raises(Conflict, match="short by 1 core"):
        adopt(region)
    report(region, "b", 0, job="other", entitlement="unknown")
    with pytest.raises(BadInput, match="no entitlement unknown"):
        adopt(region, job="other")
    assert not region.sql("SELECT name FROM jobs")
    assert region.run(restore.status, SYSTEM).strays == 3


@pytest.mark.parametrize("restored", [False, True])
def test_a_hosts_word_alone_puts_no_stray_into_discovery(region, restored):
    if restored:
        region.run(restore.begin, "restored", certain=True)
    report(region, "a", 0)
    assert len(region.run(discovery.endpoints_of, ["job"])[0].endpoints) == restored


def test_a_fence_clears_a_silent_hosts_strays(region):
    report(region, "a", 0)
    region.run(health.set_state, ["a"], "suspect", "silent")
    region.run(health.fence, SYSTEM, "a")
    region.run(strays.forget_fenced)
    assert region.run(restore.status, SYSTEM).strays == 0


def test_the_pause_waits_for_every_host_and_for_a_word_on_old_work(region):
    region.apply("job", count=2)
    region.run(job_commands.run, SYSTEM, "job", job_rules.stop)
    region.run(restore.begin, "restored", certain=True)

    def concerns():
        region.run(restore.end_if_safe)
        return region.run(restore.status, SYSTEM).concerns

    assert concerns() == ["not heard from yet: a, b", "job job: its stop would go on"]
    region.beat()
    assert not one_round(region).stops
    assert concerns() == ["job job: its stop would go on"]
    region.run(job_commands.run, SYSTEM, "job", job_rules.start)
    assert concerns() == [] and not region.run(restore.status, SYSTEM).paused


def test_a_workflow_of_a_job_that_the_database_lacks_ends(region):
    assert one_round(region, "forgotten").again is None
    assert not region.sql("SELECT key FROM outbox WHERE key = 'forgotten'")


def test_a_host_with_a_stray_is_neither_called_drained_nor_retired(region):
    report(region, "a", 0)
    name = region.run(commands.drain, SYSTEM, DrainHosts(hosts=["a"]), region.settings)
    region.procedures.signal("maintenance", name)
    region.procedures.advance()
    status = region.run(maintenance_status, SYSTEM, name)
    assert [turn.state for turn in status.hosts] == ["waiting"]
    assert "tw recovery status" in status.reason
    with pytest.raises(Conflict, match="tw recovery status"):
        region.run(retirement.retire_host, SYSTEM, "a")
