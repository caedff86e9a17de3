"""The pages of a region in trouble agree with each other, with the API and with /metrics."""

import re
from html import unescape

import pytest
from fastapi.testclient import TestClient

from opentwine.activities import job_control, maintenance_commands
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.views.maintenance import DrainHosts
from opentwine.store.broker import health
from opentwine.store.db.notifications import Notifications
from opentwine.store.directory.tokens import create_token
from opentwine.web.app import make_app
from opentwine.web.context import Services
from support.bare_region import GIB
from support.pool_region import PoolRegion

PINNED = {"volumes": {"data": {"path": "/data"}}}


@pytest.fixture
def region(database, monkeypatch, tmp_path):
    """host-1 is quarantined, host-2 silent, host-3 drained and silent, and host-4 has shrunk."""
    made = PoolRegion(database, monkeypatch, tmp_path)
    made.add_hosts(5)
    made.faulty.add("host-1")
    made.define("tuned", 500)
    made.entitle("tuned", profile="tuned")
    made.apply("picky", entitlement="tuned", placement={"require": {"rack": "host-1-rack"}})
    made.entitle("default")
    for name, host in (("checkout-api", "host-2"), ("big", "host-4")):
        rules = {"require": {"rack": f"{host}-rack"}}
        made.apply(name, placement=rules, resources={"memory": "8Gi"}, **PINNED)
    made.apply("nightly", type="batch", schedule="@daily")
    made.run(maintenance_commands.drain, SYSTEM, DrainHosts(hosts=["host-3"]), made.settings)
    made.until(lambda: made.host("host-3").drain == "drained")
    made.hosts = [host for host in made.hosts if host not in ("host-2", "host-3")]
    made.run(health.set_state, ["host-2", "host-3"], "suspect", "a test says so")
    made.settle()
    # This comes last, since the region's own steps insist that no host is over-committed.
    made.add_host("host-4", memory=4 * GIB)
    job_control.round_for(made.database, made.settings, RoundInput(job="big"))
    return made


@pytest.fixture
def http(region):
    token = region.run(create_token, role="admin", name="ada")
    services = Services(region.settings, region.database, None, Notifications(region.database, []))
    headers = {"Authorization": f"Bearer {token}"}
    with TestClient(make_app(services, None), headers=headers) as client:
        yield client


def page(http, path):
    return http.get(path).raise_for_status().text


def submit(http, path, **form):
    proof = re.search(r'name="proof" value="([^"]+)"', page(http, path))[1]
    return http.post(path, data={"proof": proof, **form}, follow_redirects=False)


def rows(html):
    return len(re.findall(r'<tr id="(?:host|job|maintenance)-', html))


def test_every_number_on_the_overview_is_the_length_of_the_list_that_it_links_to(http):
    overview = page(http, "/")
    links = re.findall(r'<a href="(/(?:hosts|jobs|maintenance)(?:[?#][^"]*)?)">(\d+)', overview)
    counted = {unescape(address).partition("#")[0]: int(number) for address, number in links}
    assert counted == {address: rows(page(http, address)) for address in counted}
    expected = {
        "/hosts": 5,
        "/hosts?health=suspect": 2,
        "/hosts?drain=drained": 1,
        "/hosts?drain=quarantined": 1,
        "/hosts?only=over_committed": 1,
        "/jobs": 4,
        "/jobs?waiting=true": 3,
        "/maintenance?waiting=true": 1,
    }
    assert expected.items() <= counted.items()
    assert "1 of 3 tasks up" in overview
    metrics = page(http, "/metrics")
    assert 'opentwine_hosts{state="suspect"} 2.0' in metrics
    assert 'opentwine_hosts_by_drain{drain="quarantined"} 1.0' in metrics
    assert "opentwine_jobs_waiting 3.0" in metrics
    assert len(http.get("/api/v1/hosts?state=suspect").json()) == 2


def test_a_hosts_page_says_why_it_is_out_of_use_and_offers_what_tw_can_do(http):
    quarantined, silent = page(http, "/hosts/host-1"), page(http, "/hosts/host-3")
    assert 'id="undrain"' in quarantined
    assert "it has no such knob" in quarantined
    assert 'id="undrain"' in silent
    assert 'id="fence"' in silent
    assert "Cancel the maintenance" in page(http, "/maintenance/drain-1/actions/cancel")
    fence = page(http, "/hosts/host-2/actions/fence")
    assert "Stays down: waits for host-2 to return" in fence
    assert submit(http, "/profiles/tuned/actions/retry").status_code == 303


def test_a_slip_shows_the_form_again_and_data_is_deleted_only_after_its_preview(http, region):
    slip = submit(http, "/hosts/host-5/actions/drain", deadline="30 moments")
    assert slip.status_code == 422
    assert 'name="deadline" value="30 moments"' in slip.text
    assert 'id="problem"' in slip.text
    unticked = submit(http, "/jobs/big/actions/approve")
    assert (unticked.status_code, 'name="operation"' in unticked.text) == (422, True)
    assert submit(http, "/jobs/big/actions/scale", count="many").status_code == 422

    first = submit(http, "/jobs/big/actions/delete", volumes="true", previewed="False")
    assert (first.status_code, "its data is deleted" in first.text) == (200, True)
    assert region.status("big").state != "deleting"
    second = submit(http, "/jobs/big/actions/delete", volumes="true", previewed="True")
    assert (second.status_code, region.status("big").state) == (303, "deleting")


def test_lists_are_searched_and_counted_and_every_link_leads_somewhere(http):
    for words in ("api", "Checkout"):
        found = page(http, f"/jobs?search={words}")
        assert (rows(found), 'id="total">1 job<' in found) == (1, True)
    assert 'id="total">1 task<' in page(http, "/jobs/checkout-api/tasks?state=unhealthy")
    assert 'id="next-run"' in page(http, "/jobs/nightly")
    assert 'href="/hosts#list">First page' in page(http, "/hosts?after=host-1")
    links = set()
    for path in ("/", "/hosts", "/hosts/host-4", "/jobs/big", "/maintenance/drain-1"):
        links.update(re.findall(r'<a [^>]*href="(/(?!openapi)[^"#]*)', page(http, path)))
    # Logs come from an agent, and this region has none.
    for link in sorted(link for link in links if "/logs" not in link):
        assert http.get(unescape(link)).status_code == 200, link


def test_the_api_has_dry_runs_on_paths_of_their_own(http, region):
    assert http.post("/api/v1/jobs/big/stop?dry_run=true").status_code == 422
    (fate,) = http.post("/api/v1/dry-run/jobs/big/stop").json()["tasks"]
    assert (fate["action"], region.status("big").tasks[0].state) == ("stop", "running")
