"""A name that is deleted and created again inherits nothing."""

import re

import pytest
from fastapi.testclient import TestClient
from pydantic import SecretStr

from opentwine.activities import entitlements, job_commands, retirement
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import NotFound, Unauthenticated
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_api import PROTOCOL, Enrolment
from opentwine.schemas.messages.rollout import Revert
from opentwine.store.broker import hosts
from opentwine.store.db.notifications import Notifications
from opentwine.store.directory import tokens
from opentwine.store.shard import secrets
from opentwine.store.views.events import list_events
from opentwine.store.views.rollouts import get_rollout
from opentwine.store.views.secrets import list_secrets
from opentwine.web.app import make_app
from opentwine.web.context import Services

KEY = SecretStr("k" * 43)
TEAM = Caller("id", "sam", "operator", "staging")


def set_secret(region, value):
    region.run(job_commands.set_secrets, SYSTEM, KEY, "staging", {"password": value})


def delete(region, job):
    region.run(job_commands.run, SYSTEM, job, commands.delete)
    region.settle()


def test_a_new_entitlement_gets_nothing_of_the_old_one_s(region):
    def kinds(caller):
        found = region.run(list_events, caller, entitlement="staging", limit=1000)
        return [each.kind for each in found.items]

    set_secret(region, "old")
    region.apply("web", entitlement="staging")
    (host,), rollout = region.places("web"), region.status("web").rollout.id
    delete(region, "web")
    assert "rollout.started" in kinds(TEAM)
    region.run(entitlements.delete_entitlement, SYSTEM, "staging")
    region.entitle("staging")

    assert kinds(TEAM) == ["entitlement.applied"]
    assert "rollout.started" in kinds(SYSTEM)
    assert not region.run(list_secrets, TEAM).items
    with pytest.raises(NotFound):
        region.run(get_rollout, Caller("id", "dee", "reader", "default"), rollout)
    # The host's logs and images are the old team's.
    region.applied.clear()
    region.apply("web", entitlement="staging", placement={"require": {"rack": f"{host}-rack"}})
    assert [(each[0], each[-1]) for each in region.applied] == [(host, True)]
    assert region.status("web").revision == 1


def test_a_revert_takes_the_newest_value_of_a_secret_that_was_deleted_and_set_again(one_database):
    region = one_database
    set_secret(region, "of the old secret")
    region.submit("web", entitlement="staging", secrets={"password": {"env": "PASSWORD"}})
    region.apply("web", entitlement="staging")
    region.run(secrets.delete_secret, SYSTEM, "staging", "password")
    set_secret(region, "leaked")
    set_secret(region, "newest")
    origin = job_commands.Origin(SYSTEM)
    decision = region.run(job_commands.decide_revert, origin, Revert(job="web", to=1))
    assert decision.changes.after.target.secret_versions == {"password": 2}


@pytest.mark.parametrize("had_agent", [True, False])
def test_a_new_machine_gets_nothing_of_a_retired_one_s(one_database, had_agent):
    region = one_database

    def enrol(agent, **facts):
        token = region.run(tokens.create_token, role="host", host="box")
        facts = HostFacts(name="box", **facts)
        enrolment = Enrolment(
            protocol=PROTOCOL, version="0", agent_id=agent, facts=facts, drivers=[]
        )
        region.run(hosts.enrol, enrolment, "local", region.run(tokens.authenticate, token).token_id)
        return token

    def load(**facts):
        region.run(hosts.import_hosts, [HostFacts(name="box", **facts)], "ada")

    load(rack="r1", labels={"tier": "pci"})
    old = enrol("old", labels={"disk": "ssd"}) if had_agent else None
    region.run(retirement.retire_host, SYSTEM, "box")
    assert region.host("box").rack == "r1"
    load(datacenter="east")
    new = enrol("new", labels={"disk": "hdd"}, datacenter="west")

    host = region.host("box")
    assert (host.datacenter, host.rack, host.labels) == ("east", "", {"disk": "hdd"})
    assert region.run(tokens.authenticate, new).host == "box"
    if old:
        with pytest.raises(Unauthenticated, match="revoked"):
            region.run(tokens.authenticate, old)


def test_pages_link_to_nothing_that_was_deleted_and_a_new_job_has_its_own_timeline(region):
    region.submit("kept", entitlement="production", volumes={"data": {"path": "/data"}})
    region.submit("again", entitlement="production")
    region.apply("gone", entitlement="staging")
    (host,) = region.places("kept")
    for job in ("kept", "again", "gone"):
        region.run(job_commands.run, SYSTEM, job, commands.delete)
    region.settle()
    region.run(entitlements.delete_entitlement, SYSTEM, "staging")
    region.sql("UPDATE events SET at = 1 WHERE job = 'again' RETURNING id")
    region.submit("again", entitlement="production")
    region.sql("UPDATE jobs SET created_at = 2 WHERE name = 'again' RETURNING name")
    region.exchange()

    headers = {"Authorization": f"Bearer {region.run(tokens.create_token, role='admin')}"}
    services = Services(region.settings, region.database, None, Notifications(region.database, []))
    with TestClient(make_app(services, None), headers=headers) as http:
        pages = "".join(
            http.get(path).raise_for_status().text for path in ("/", "/events", f"/hosts/{host}")
        )
        timeline = http.get("/jobs/again").raise_for_status().text
    assert "kept/0" in pages and "asked to delete the job" in pages
    linked = set(re.findall(r'href="(/(?:jobs|entitlements)/[^"]+)"', pages))
    assert {"/jobs/again", "/entitlements/production"} <= linked
    assert not [each for each in linked if re.search("kept|gone|staging", each)]
    assert "applied revision 1" in timeline and "asked to delete" not in timeline
