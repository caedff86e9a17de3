"""The pages of a real stack, in a real browser. Every test also checks what the browser loaded."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from temporalio import activity
from temporalio.worker import Worker

from opentwine.schemas.errors import BadInput
from opentwine.schemas.inventory import HostFacts
from opentwine.sdk import Client
from support.waiting import DEFAULT_TIMEOUT, wait_until

MARKUP = """"'></pre><b id=markup>bold</b><img src=x> {{ 7*7 }} &amp;"""
QUICK = {"min_healthy": "0s", "max_unavailable": 1}
NAP = {"command": ["sleep", "600"], "update": QUICK}


@pytest.fixture(scope="module")
def region(new_module_stack):
    return new_module_stack(hosts=1, env={"TW_SUSPECT_AFTER": "120s", "TW_LOST_AFTER": "300s"})


@pytest.fixture(scope="module")
def admin(region):
    with Client(region.env["TW_URL"], region.env["TW_TOKEN"]) as client:
        client.entitlements.apply({"name": "shop", "share": "default"})
        deploy(client, NAP | {"name": "nap"})
        yield client


@pytest.fixture
def new_page(browser, region, admin):
    """`new_page("/jobs")` is signed in there, as the admin unless a token is given."""
    url, contexts, faults = region.env["TW_URL"], [], []

    def make(path=None, *, token=None, **options):
        contexts.append(context := browser.new_context(base_url=url, **options))
        context.set_default_timeout(DEFAULT_TIMEOUT * 1000)
        context.on("request", lambda r: r.url.startswith(f"{url}/") or faults.append(r.url))
        context.on("response", lambda r: r.status >= 500 and faults.append(r.url))
        context.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        context.on("weberror", lambda error: faults.append(error.error))
        page = context.new_page()
        if path:
            with Client(url, token or region.env["TW_TOKEN"]) as client:
                page.goto(client.pages.sign_in_link(path).url)
        return page

    yield make
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def refusing_controller(region, admin):
    """The controller `stubborn` approves nothing, and gives MARKUP as its reason."""
    token, done = admin.tokens.create("controller", entitlement="default").token, threading.Event()

    @activity.defn(name="TaskControl")
    async def refuse(request: dict) -> dict:
        return {"ack": [], "reason": MARKUP}

    async def serve():
        client = await region.temporal_client(token)
        async with Worker(client, task_queue="controller/default/stubborn", activities=[refuse]):
            await asyncio.to_thread(done.wait)

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(asyncio.run, serve())
        yield
        done.set()
        serving.result()


def deploy(client, spec):
    client.jobs.apply(spec)
    client.jobs.wait(spec["name"], timeout=DEFAULT_TIMEOUT)


def confirm(page, verb):
    page.get_by_role("link", name=f"{verb}…").click()
    page.get_by_role("button", name=verb, exact=True).click()


def proof_in(html):
    return re.search(r'name="proof" value="([\w-]+)"', html)[1]


def test_a_token_signs_in_until_it_is_revoked(new_page, admin):
    token, page = admin.tokens.create("reader", name="rita"), new_page()
    assert page.goto("/jobs?prefix=na").status == 401
    page.get_by_label("Token").fill("twt_wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not known here")
    page.get_by_label("Token").fill(token.token)
    page.keyboard.press("Enter")
    expect(page.locator("#job-nap")).to_contain_text("running")
    assert page.url.endswith("/jobs?prefix=na")
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
    assert token.token.split("_")[2] not in cookie["value"]
    assert page.request.get("/api/v1/jobs").status == 401

    admin.tokens.revoke(token.id)
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_the_link_from_tw_ui_works_once_and_signing_out_ends_it(new_page, region):
    link, page = region.tw("ui", "nap").stdout.strip(), new_page()
    page.goto(link)
    assert page.url == f"{region.env['TW_URL']}/jobs/nap"
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    assert page.goto(link).status == 401
    expect(page.get_by_role("alert")).to_contain_text("has been used")
    assert page.goto("/").status == 401


@pytest.mark.parametrize("elsewhere", ["//example.test", "/\\example.test", "http://example.test"])
def test_signing_in_never_leads_off_the_server(region, admin, elsewhere):
    with region.http_as(None) as http:
        reply = http.post("/sign-in", data={"token": region.env["TW_TOKEN"], "then": elsewhere})
    assert reply.headers["location"] == "/"
    with pytest.raises(BadInput):
        admin.pages.sign_in_link(elsewhere)


def test_a_rollout_is_followed_live_then_promoted_and_reverted(new_page, admin):
    spec = NAP | {"name": "web", "count": 2, "env": {"V": "1"}, "update": QUICK | {"canary": 1}}
    deploy(admin, spec)
    page = new_page("/jobs/web")
    page.evaluate("window.sameLoad = true")
    page.get_by_role("link", name="Pause…").focus()
    admin.jobs.apply(spec | {"env": {"V": "2"}})
    expect(page.locator("#state")).to_have_text("canary")
    expect(page.locator("#grid .revision")).to_contain_text(["Revision 2", "Revision 1"])
    expect(page.get_by_role("link", name="Pause…")).to_be_focused()
    assert page.evaluate("window.sameLoad")
    workflow = page.get_by_role("link", name="Workflow in Temporal").get_attribute("href")
    assert "/namespaces/default/workflows/rollout%2Fdefault%2Fweb%2F" in workflow

    confirm(page, "Promote")
    expect(page.locator("#rollout")).to_contain_text("revision 2 is rolled out")
    page.get_by_role("link", name="Revert…").click()
    expect(page.locator("del")).to_have_text("- V: '2'")
    expect(page.locator("ins")).to_have_text("+ V: '1'")
    page.get_by_role("button", name="Revert").click()
    expect(page.locator("#rollout")).to_contain_text("reverted to revision 1")


def test_a_live_page_keeps_what_is_typed_and_says_when_it_is_out_of_date(new_page, admin):
    page = new_page("/events")
    page.get_by_label("Words or author").fill("half-typ")
    admin.tokens.create("reader", name="newcomer")
    expect(page.get_by_role("table")).to_contain_text("newcomer")
    expect(page.get_by_label("Words or author")).to_have_value("half-typ")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("not answering")


def test_a_log_stands_still_while_it_is_read_and_the_page_says_so(new_page, admin):
    script = "seq 200; while sleep 0.2; do date +%s%N; done"
    deploy(admin, NAP | {"name": "chatty", "command": ["sh", "-c", script]})
    page = new_page("/jobs/chatty/logs?tail=150")
    log, live = page.locator("#log"), page.locator("#live")
    expect(log).to_contain_text(re.compile("[0-9]{19}"))
    log.evaluate("log => log.scrollTop = -300")
    read = log.text_content()
    expect(live).to_have_text("Paused")
    assert (log.text_content(), log.evaluate("log => log.scrollTop")) == (read, -300)
    log.evaluate("log => log.scrollTop = 0")
    expect(log).not_to_have_text(read)
    expect(live).to_have_text("Live")
    admin.jobs.stop("chatty")


def test_an_action_needs_this_sessions_form_from_this_site(new_page, admin, region):
    page, other = new_page("/jobs/nap/actions/pause"), new_page("/")
    own, foreign = proof_in(page.content()), proof_in(other.content())
    for proof, headers in [
        ("", {}),
        (foreign, {}),
        (own, {"Origin": "http://127.0.0.1:1"}),
        (own, {"Sec-Fetch-Site": "same-site"}),
    ]:
        reply = page.request.post(page.url, form={"proof": proof, "revision": 1}, headers=headers)
        assert reply.status == 403, (proof, headers)
    page.locator("main [name=proof]").evaluate("field => field.value = 'stale'")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#problem")).to_contain_text("nothing was changed")
    assert not region.get("jobs/nap/summary")["paused"]

    outdated = page.request.post("/jobs/nap/actions/resume", form={"proof": own, "revision": 7})
    assert (outdated.status, "since you were asked" in outdated.text()) == (409, True)


def test_the_keyboard_is_enough_and_javascript_is_not_needed(new_page, admin, region):
    token = admin.tokens.create("operator", name="olga").token
    page = new_page("/jobs", token=token, java_script_enabled=False)

    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(":focus").all_inner_texts() == [text]:
                return
        pytest.fail(f"Tab never reaches {text}")

    def follow(text):
        tab_to(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    follow("nap")
    follow("Pause…")
    assert not region.get("jobs/nap/summary")["paused"]
    follow("Pause")
    expect(page.locator("#state")).to_have_text("paused")
    expect(page.locator("#rollout")).to_contain_text("paused the job by olga")
    confirm(page, "Resume")
    expect(page.locator("#state")).to_have_text("running")


def test_users_text_stays_text_and_an_operator_can_overrule_a_controller(
    new_page, admin, region, refusing_controller
):
    command = ["sh", "-c", 'echo "$NOTE"; exec sleep 600']
    spec = NAP | {"name": "odd", "command": command, "controller": {"name": "stubborn"}}
    deploy(admin, spec | {"env": {"NOTE": MARKUP}})
    admin.jobs.restart("odd")
    place = {"datacenter": MARKUP, "labels": {"note": MARKUP}}
    admin.hosts.add([HostFacts(name="shelf", kind="inventory", **place)])
    page = new_page("/jobs/odd")
    expect(page.locator("#waiting")).to_contain_text(MARKUP)
    for path in [
        "/",
        "/jobs",
        "/jobs/odd/revisions",
        "/jobs/odd/logs",
        "/jobs/odd/tasks/0",
        "/hosts",
        "/hosts/shelf",
        f"/events?{urlencode({'text': MARKUP})}",
        "/jobs/odd/actions/approve",
        "/jobs/odd",
    ]:
        page.goto(path)
        # YAML doubles the quote with which it begins.
        expect(page.locator("main")).to_contain_text(MARKUP[2:])
        assert page.locator("#markup, main img").count() == 0, path

    confirm(page, "Approve")
    expect(page.locator("#rollout")).to_contain_text("overrode the controller")
    wait_until(lambda: region.get("jobs/odd/summary")["settled"])


def test_the_map_leads_to_a_host_which_can_be_drained_and_undrained(new_page, admin):
    place = {"datacenter": "north", "power_domain": "p1", "rack": "r1"}
    admin.hosts.add([HostFacts(name="spare", kind="inventory", **place)])
    page = new_page("/hosts")
    page.locator("#map").get_by_role("link", name="north").click()
    expect(page.locator("#list tbody th")).to_have_text(["spare"])
    page.get_by_role("link", name="spare: free pool").click()
    confirm(page, "Drain")
    expect(page.locator("#turn-spare")).to_contain_text("away")
    page.locator("#turn-spare").get_by_role("link").click()
    confirm(page, "Undrain")
    expect(page.get_by_role("link", name="Drain…", exact=True)).to_be_visible()


def test_a_team_sees_only_its_own_and_a_reader_changes_nothing(region, admin):
    team = admin.tokens.create("operator", entitlement="shop").token
    with region.http_as(team) as http:
        for path in ("/", "/jobs", "/events?job=nap&kind=rollout", "/hosts/host-1"):
            # The admin looks first: what is kept for one caller must not reach the other.
            wait_until(lambda path=path: "/jobs/nap" in region.http.get(path).text)
            assert "/jobs/nap" not in http.get(path).raise_for_status().text, path
        for part in ("", "/tasks", "/tasks/0", "/revisions", "/logs", "/actions/revert"):
            assert http.get(f"/jobs/nap{part}").status_code == 403, part
        assert http.get("/entitlements/default").status_code == 403
        assert http.get("/entitlements/shop").status_code == 200

    for token in (team, admin.tokens.create("reader").token):
        with region.http_as(token) as http:
            assert "/actions/" not in http.get("/jobs/nap").text + http.get("/hosts/host-1").text
            form = {"proof": proof_in(http.get("/").text), "revision": 1, "to": 1, "operation": "x"}
            for path in (
                *(f"/jobs/nap/actions/{verb}" for verb in ("pause", "revert", "approve")),
                *(f"/hosts/host-1/actions/{verb}" for verb in ("drain", "undrain", "fence")),
                "/maintenance/any/actions/cancel",
                "/failover/release",
            ):
                reply = http.post(path, data=form)
                assert (reply.status_code, "may not" in reply.text) == (403, True), path
    with region.http_as(admin.tokens.create("host", host="host-1").token) as http:
        assert http.get("/hosts").status_code == 403


def test_every_page_fits_a_phone_and_every_link_leads_somewhere(new_page, admin, region):
    scaling = {"min": 1, "max": 1, "metric": {"pushed": "rps"}, "target": "10"}
    deploy(admin, NAP | {"name": "elastic", "autoscale": scaling})
    region.http.post("/api/v1/jobs/elastic/metrics/rps", json={"value": 4}).raise_for_status()
    admin.profiles.apply({"name": "plain"})
    later = {"name": "later", "hosts": ["host-1"], "start": "2100-01-01T00:00:00Z"}
    region.http.post("/api/v1/maintenances", json=later).raise_for_status()

    page, links = new_page("/", viewport={"width": 360, "height": 700}), set()
    for path, shown in {
        "/": "#under-way",
        "/jobs": "#job-elastic",
        "/jobs/elastic": "#load svg[aria-label*='load between 4 and 4']",
        "/hosts": "#host-host-1",
        "/hosts/host-1": "a[href='/maintenance/later']",
        "/entitlements/default": "#use svg[aria-label*='held between 0 and 1']",
        "/maintenance/later": "#turn-host-1",
        "/profiles": "a[href='/profiles/plain']",
        "/shards": "#shard-shard-1",
        "/jobs/elastic/tasks": "a[href='/hosts/host-1']",
        "/jobs/elastic/actions/stop": "#fate-elastic-0",
    }.items():
        assert "default-src 'none'" in page.goto(path).headers["content-security-policy"]
        expect(page.locator(shown)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        ends = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
        assert max(page.locator("main td").evaluate_all(ends), default=0) <= 360, path
        links.update(re.findall(r'<a [^>]*href="(/(?!openapi)[^"#]*)', page.content()))
    for link in links:
        assert region.http.get(link.replace("&amp;", "&")).status_code == 200, link


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/jobs/none", 404, "no job none"),
        ("/jobs/nap/tasks/9", 404, "no task 9"),
        ("/jobs/nap/revisions?show=9", 404, "no revision 9"),
        ("/jobs/nap/actions/revert", 409, "no earlier revision"),
        ("/events?after=99999999999999999999", 422, "after"),
        ("/events?text=%00", 422, "NUL"),
        ("/hosts?colour=plaid", 422, "colour"),
        ("/nowhere", 404, "no page"),
    ],
)
def test_a_bad_address_gets_a_page_that_names_the_cause(region, admin, path, status, cause):
    reply = region.http.get(path, headers={"Accept": "text/html"})
    assert (reply.status_code, reply.headers["content-type"][:9]) == (status, "text/html")
    assert cause in reply.text


def test_a_tasks_page_charts_its_cpu_and_memory(new_page):
    usage = new_page("/jobs/nap/tasks/0").locator("#usage")
    expect(usage.get_by_role("img", name=re.compile(r"CPU \(cores\): used"))).to_be_visible()
    expect(usage.get_by_role("img", name=re.compile(r"Memory \(MiB\): used"))).to_be_visible()
    expect(usage).to_contain_text("0 out-of-memory kills")
