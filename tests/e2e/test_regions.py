"""Two regions, each a whole dev stack with one host. The tests run in order."""

import asyncio
import json
import os
import signal

import psycopg
import pytest

from opentwine.schemas.errors import BadInput
from support.services import client_of, histories, roll_out, tasks_of
from support.waiting import wait_until


def web(version, bake="1s", **fields):
    return {
        "kind": "job",
        "name": "web",
        "command": ["sleep", str(3600 + version)],
        "update": {"min_healthy": "100ms", "max_unavailable": 2, "auto_revert": True},
        "regions": [{"name": "east", "count": 2, "bake": "1s"}, {"name": "west", "bake": bake}],
        **fields,
    }


@pytest.fixture(scope="module")
def stacks(new_module_stack):
    made = {
        name: new_module_stack(hosts=1, wait=False, env={"TW_REGION": name})
        for name in ("east", "west")
    }
    return {name: stack.wait_ready() for name, stack in made.items()}


@pytest.fixture(scope="module")
def west(stacks):
    with client_of(stacks["west"]) as client:
        yield client


@pytest.fixture(scope="module")
def peer_token(west):
    return west.tokens.create("admin", name="from-east").token


@pytest.fixture(scope="module")
def east(stacks, peer_token):
    url = stacks["west"].env["TW_URL"]
    stacks["east"].tw("region", "add", "west", "--url", url, input=f"{peer_token}\r\n")
    with client_of(stacks["east"]) as client:
        yield client


def ended(client, job="web"):
    return wait_until(lambda: client.regions.status(job), holds=lambda status: status.ended_at)


def spec_in(client):
    return client.jobs.revision("web", client.jobs.summary("web").revision).spec


def test_apply_takes_a_job_through_its_regions_in_order(stacks, east, west, tmp_path):
    assert [(each.name, each.local) for each in east.regions.list()] == [
        ("east", True),
        ("west", False),
    ]
    notes = east.documents.plan([web(1)])[0].notes
    assert notes[-3:-1] == [
        "1. east: 2 task(s), then bake for 1s",
        "2. west: 1 task(s), then bake for 1s",
    ]
    (tmp_path / "web.json").write_text(json.dumps(web(1)))
    assert "rolled out in east, west" in stacks["east"].tw("apply", tmp_path / "web.json").stdout

    first, second = east.jobs.summary("web"), west.jobs.summary("web")
    assert (first.healthy, second.healthy) == (2, 1)
    assert (second.rollout.started_at - first.rollout.ended_at).total_seconds() >= 1
    assert second.rollout.author == "dev in east via from-east"
    assert spec_in(east)["regions"] == spec_in(west)["regions"] == []
    assert east.documents.plan([web(1)])[0].action == "none"
    east.regions.apply(web(1))
    assert [leg.reason for leg in ended(east).regions] == ["unchanged"] * 2


def test_a_crash_during_a_bake_reverts_every_region_even_if_the_workflow_is_lost(
    stacks, east, west
):
    async def terminate():
        temporal = await stacks["east"].temporal_client(direct=True)
        await temporal.get_workflow_handle("global-rollout/web").terminate()

    east.regions.apply(web(2, bake="10m"))
    wait_until(lambda: east.regions.status("web").regions[1].state == "baking")
    asyncio.run(terminate())
    os.kill(tasks_of(west, "web")[0].pid, signal.SIGKILL)

    status = ended(east)
    assert [status.state, *(leg.state for leg in status.regions)] == ["failed"] + ["reverted"] * 2
    assert spec_in(east)["command"] == spec_in(west)["command"] == ["sleep", "3601"]
    shown = stacks["east"].tw("region", "status", "web").stdout
    assert "west: its tasks crashed 1 time(s) during the bake; reverted east, west" in shown


def test_a_team_has_only_its_own_rights_in_the_other_region(stacks, east, west):
    for region in (east, west):
        region.entitlements.apply({"name": "shop", "share": "default"})
    roll_out(west, {"name": "billing", "command": ["sleep", "3600"]})
    token = east.tokens.create("operator", entitlement="shop").token
    attempts = {
        "taken by a job of another entitlement": {"name": "billing"},
        "only an admin": {"name": "spy", "type": "system", "placement": {"whole_fleet": True}},
    }
    with stacks["east"].http_as(token) as team:
        for refusal, fields in attempts.items():
            spec = web(1, entitlement="shop", regions=[{"name": "west"}], **fields)
            reply = team.post("/api/v1/global-rollouts", json={"spec": spec})
            assert reply.is_success, reply.text
            assert refusal in ended(east, fields["name"]).reason
        assert team.post("/api/v1/global-rollouts", json={"spec": web(3)}).status_code == 403
    assert west.jobs.summary("billing").entitlement == "default"


def test_regions_are_never_ignored_or_guessed(stacks, east, peer_token):
    with pytest.raises(BadInput, match="JobRollout changes this region alone"):
        east.jobs.apply(web(3))
    with pytest.raises(BadInput, match="there is no region north, only east, west"):
        east.regions.apply(web(3, regions=[{"name": "north"}]))
    east.regions.add("north", stacks["west"].env["TW_URL"], peer_token)
    east.regions.apply(web(3, regions=[{"name": "north"}]))
    assert "leads to the region west, not north" in ended(east).reason


def test_the_peers_token_is_neither_in_the_database_nor_in_temporal(stacks, east, peer_token):
    events = histories(stacks["east"], "web")["GlobalRollout"]
    with psycopg.connect(stacks["east"].env["TW_DATABASE_URL"]) as database:
        rows = [database.execute(f"TABLE {table}").fetchall() for table in ("peers", "events")]
    assert all(rows) and peer_token[-48:] not in f"{events}{rows}{stacks['east'].log_tails(1000)}"


def test_a_region_that_is_down_is_waited_for_and_hinders_no_other(stacks, east):
    stacks["west"].crash("server")
    east.regions.apply(web(4, regions=[{"name": "west"}, {"name": "east"}]))
    wait_until(lambda: "waits for the region to answer" in east.regions.status("web").summary)
    roll_out(east, {"name": "own", "command": ["sleep", "3600"]})
    assert spec_in(east)["command"] == ["sleep", "3601"]
    assert east.regions.cancel("web").summary == "failed: dev cancelled it; spared west, east"
