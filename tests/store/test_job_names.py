"""Features, aliases and what a host may learn of names, on a bare database."""

import pytest

from opentwine.activities import job_commands
from opentwine.activities.dry_runs import plan_job
from opentwine.formats.documents import parse_job
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import Conflict, Forbidden
from opentwine.schemas.features import ALL_FEATURES
from opentwine.schemas.inventory import HostFacts
from opentwine.store.broker.hosts import import_hosts
from opentwine.store.shard import job_names
from opentwine.store.views.rollouts import get_revision
from support.bare_region import BareRegion

PRIVATE = {"image": "app", "network": "private", "ports": {"web": {"to": 80}}}


@pytest.fixture
def region(database, monkeypatch):
    region = BareRegion(database, monkeypatch)
    region.add_host("old")
    return region


def spec(**fields):
    return parse_job({"kind": "job", "name": "job", "command": ["run"], **fields})


def apply(region, caller=SYSTEM, **fields):
    return region.run(job_commands.apply, job_commands.Origin(caller), spec(**fields))


def test_a_plan_says_what_a_host_needs_and_only_a_host_that_reports_it_fits(region):
    plan = region.run(plan_job, SYSTEM, spec(**PRIVATE))
    assert not plan.fits
    assert (
        "1 lacks the feature private-network (it needs a current agent that runs as root"
        in plan.reason
    )

    region.add_host("new", drivers=["process", "container"], features=ALL_FEATURES)
    region.apply("job", count=2, liveness={"command": ["true"]})
    assert region.places("job") == ["new", "new"]


def test_an_inventory_only_host_has_every_feature(region):
    facts = HostFacts(name="listed", kind="inventory", cpu_milli=1000, memory=2**30)
    region.run(import_hosts, [facts], "test")
    assert region.run(plan_job, SYSTEM, spec(**PRIVATE)).fits


def test_only_an_admin_adds_a_capability(region):
    team = Caller(token_id="1", name="team", role="operator", entitlement="default")
    assert apply(region, team, image="app", capabilities={"drop": ["ALL"]}).changed
    with pytest.raises(Forbidden, match="add a capability"):
        apply(region, team, image="app", capabilities={"add": ["NET_ADMIN"]})
    assert apply(region, image="app", capabilities={"add": ["NET_ADMIN"]}).changed


@pytest.mark.parametrize("fields", [{"aliases": ["db"]}, {"aliases": ["first"]}, {"name": "db"}])
def test_a_name_belongs_to_one_job_of_an_entitlement(region, fields):
    region.entitle("other")
    apply(region, name="first", aliases=["db"])
    with pytest.raises(Conflict, match="is already a name of job first"):
        apply(region, **fields)
    assert apply(region, entitlement="other", **fields).changed


def test_a_new_alias_restarts_nothing_and_reaches_the_names(region):
    region.apply("db", count=2, ports={"sql": "auto"})
    region.apply("portless")
    attempts = region.sql("SELECT generation FROM attempts ORDER BY 1")

    region.apply("db", count=2, ports={"sql": "auto"}, aliases=["main"])

    assert region.sql("SELECT generation FROM attempts ORDER BY 1") == attempts
    (named,) = region.run(job_names.names_of, "default").changed
    assert (named.job, named.aliases) == ("db", ["main"])
    assert [member.healthy for member in named.members] == [True, True]


def test_a_host_with_no_private_task_may_read_no_names(region):
    region.apply("db", ports={"sql": "auto"})
    assert region.run(job_names.entitlements_on, "old") == set()


@pytest.mark.parametrize("first", [{}, {"signal": "TERM"}], ids=["left out", "as 0.1.0 stored it"])
def test_the_default_stop_signal_is_always_shown_and_never_a_change(region, first):
    apply(region, image="app", stop=first)
    shown = region.run(get_revision, SYSTEM, spec().name, 1)
    assert shown.spec["stop"]["signal"] == spec(image="app").document()["stop"]["signal"] == "TERM"
    assert shown.stop_signal_from_image == (not first)

    for stop in ({}, shown.spec["stop"]):
        plan = region.run(plan_job, SYSTEM, spec(image="app", stop=stop))
        assert (plan.action, plan.changes) == ("none", [])
        assert not apply(region, image="app", stop=stop).changed


def test_sidecars_count_towards_what_a_task_books(region):
    region.add_host("new", features=ALL_FEATURES)
    sidecar = {"name": "side", "command": ["run"], "resources": {"cpu": 2, "memory": "1Gi"}}

    region.apply("job", resources={"cpu": 1, "memory": "1Gi"}, sidecars=[sidecar])

    assert region.sql("SELECT host, cpu, memory FROM placements") == [("new", 3000, 2 * 2**30)]
    too_large = spec(sidecars=[sidecar | {"resources": {"cpu": 10}}])
    assert not region.run(plan_job, SYSTEM, too_large).fits
