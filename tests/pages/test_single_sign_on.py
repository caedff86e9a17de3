"""Signing in through a real OpenID Connect provider's process, in a browser and with `tw login`."""

import json
import re
import subprocess
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from opentwine.schemas.errors import Unauthenticated
from opentwine.schemas.settings import Settings
from opentwine.store.db import Database, retention
from opentwine.store.directory import tokens
from support.bare_server import BareServer
from support.stack import TW, clean_environment
from support.waiting import DEFAULT_TIMEOUT, wait_until

ROLES = {"sre": "admin", "shop": "operator:shop", "staff": ["reader"]}
USERS = {
    "fleet": {"email": "fleet@example.com", "groups": ["sre", "staff"]},
    "team": {"email": "<b>team</b>@example.com", "groups": ["shop", "staff"]},
    "guest": {"email": "guest@example.com", "groups": ["visitors"]},
}


@pytest.fixture(scope="module")
def site(new_database, claims, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), claims.port()
    issuer = f"http://127.0.0.1:{port}"
    with ExitStack() as cleanup:
        log = cleanup.enter_context((folder / "provider.log").open("w"))
        command = [TW.with_name("oidc-provider-mock"), f"--port={port}"]
        command += ["--require-registration=true", "--require-nonce=true"]
        command += [f"--user-claims={json.dumps({'sub': k} | v)}" for k, v in USERS.items()]
        provider = cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        cleanup.callback(provider.kill)
        url = cleanup.enter_context(new_database())
        database = cleanup.enter_context(closing(Database(url)))
        server = cleanup.enter_context(closing(BareServer(folder, claims, url)))
        http = cleanup.enter_context(httpx.Client(trust_env=False, timeout=60))
        registration = {"redirect_uris": [f"{server.url}/oidc/callback"]}
        client = wait_until(
            lambda: http.post(f"{issuer}/oauth2/clients", json=registration),
            ignoring=httpx.TransportError,
        ).json()
        server.launch(
            TW_SECRET_KEY="key",
            TW_OIDC_ISSUER=issuer,
            TW_OIDC_CLIENT_ID=client["client_id"],
            TW_OIDC_CLIENT_SECRET=client["client_secret"],
            TW_OIDC_ROLES=json.dumps(ROLES),
        ).wait_ready()
        admin = cleanup.enter_context(
            server.client(database.run(tokens.create_token, role="admin"))
        )
        admin.entitlements.apply({"name": "shop"})
        yield SimpleNamespace(
            url=server.url,
            http=http,
            server=server,
            admin=admin,
            database=database,
            provider=provider,
        )


@pytest.fixture
def page(browser, site):
    with browser.new_context(base_url=site.url) as context:
        context.set_default_timeout(DEFAULT_TIMEOUT * 1000)
        # The provider's pages link to a style sheet on the internet.
        context.route(re.compile("^https:"), lambda route: route.abort())
        yield context.new_page()


@pytest.fixture
def visitor(site):
    with httpx.Client(base_url=site.url, trust_env=False, timeout=60) as client:
        yield client


def authorize(page, user):
    page.get_by_placeholder("sub").fill(user)
    page.get_by_role("button", name="Authorize").click()


def back_from_provider(visitor, form, **query):
    """The address of the callback, to which the provider sends the visitor."""
    address = visitor.get("/oidc/start", params=query).headers["location"]
    assert "code_challenge_method=S256" in address
    return httpx.URL(visitor.post(address, data=form).headers["location"])


def tokens_of(site, user):
    return [token for token in site.admin.tokens.list() if token.subject == user]


def test_a_person_signs_in_where_they_were_going_and_signs_out(site, page):
    page.goto("/hosts?state=lost")
    page.get_by_role("link", name="Use single sign-on").click()
    authorize(page, "fleet")
    expect(page.locator(".who")).to_have_text("fleet@example.com")
    assert page.url == f"{site.url}/hosts?state=lost"
    assert [token.role for token in tokens_of(site, "fleet")] == ["admin"]

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert tokens_of(site, "fleet") == []


def test_a_person_with_two_roles_chooses_one(site, page):
    page.goto("/oidc/start")
    authorize(page, "team")
    expect(page.get_by_role("radio")).to_have_count(2)
    page.get_by_label("reader of every entitlement").check()
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator(".who")).to_have_text(USERS["team"]["email"])
    (token,) = tokens_of(site, "team")
    assert (token.role, token.entitlement) == ("reader", None)

    site.admin.tokens.revoke(token.id)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("revoked: sign in again")


def test_tw_login_acts_in_the_persons_name_until_logout(site, page, tmp_path):
    env = clean_environment() | {"XDG_CONFIG_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}

    def tw(*arguments, **more):
        options = {"input": "value", "capture_output": True, "text": True}
        return subprocess.run([TW, *arguments], env=env | more, **options)

    command = [TW, "login", site.url, "--no-browser", "--json", "--timeout=2m"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as login:
        link, code = (login.stderr.readline().split()[-1] for _ in range(2))
        page.goto(link)
        authorize(page, "team")
        page.get_by_label("Code from the terminal").fill("WRON-G000")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("alert")).to_contain_text("not the terminal's code")
        assert tokens_of(site, "team") == []
        page.get_by_label("Code from the terminal").fill(f" {code.lower()}")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("heading")).to_have_text("The terminal is signed in")
        assert json.load(login.stdout)["entitlement"] == "shop"

    saved = tmp_path / "opentwine/logins.json"
    token = json.loads(saved.read_text())[0]["token"]
    assert saved.stat().st_mode & 0o777 == 0o600
    assert token.split("_")[2] not in link
    assert tw("secret", "set", "pin").returncode == 0
    assert [e.author for e in site.admin.events.list(kind="secret.set")] == [USERS["team"]["email"]]
    assert "may not" in tw("secret", "set", "pin", "--entitlement", "default").stderr
    assert "there is no token" in tw("job", "list", TW_URL=f"{site.url}/other").stderr

    assert json.loads(tw("logout", "--json").stdout)["revoked"]
    assert token not in saved.read_text()
    with site.server.client(token) as client, pytest.raises(Unauthenticated, match="tw login"):
        client.tokens.whoami()


@pytest.mark.parametrize(
    ("form", "query", "status", "cause"),
    [
        ({"sub": "guest"}, {}, 403, "The groups are visitors"),
        ({"action": "deny"}, {}, 401, "did not sign you in"),
        ({"sub": "team"}, {"role": "admin"}, 403, "may not sign in as admin"),
    ],
)
def test_a_refusal_says_why(visitor, form, query, status, cause):
    answer = visitor.get(back_from_provider(visitor, form, **query))
    assert (answer.status_code, cause in answer.text) == (status, True)
    assert visitor.get("/").status_code == 401


def test_an_answer_counts_once_and_only_for_the_attempt_that_asked(site, visitor):
    one, other = (
        back_from_provider(visitor, {"sub": "fleet"}, then="//127.0.0.1:9") for _ in range(2)
    )
    assert "another browser" in site.http.get(one).text
    swapped = visitor.get(one.copy_set_param("code", other.params["code"]))
    assert (swapped.status_code, "nonce" in swapped.text) == (401, True)

    cookies = dict(visitor.cookies)
    assert visitor.get(one).headers["location"] == "/"
    visitor.cookies = cookies
    assert visitor.get(one).status_code == 401


def test_the_form_gives_no_more_than_the_groups_do_and_works_once(visitor):
    form = visitor.get(back_from_provider(visitor, {"sub": "team"})).headers["location"]
    cookies, good = dict(visitor.cookies), {"role": "reader:shop"}
    assert visitor.post(form, data={"role": "operator"}).status_code == 403
    assert visitor.post(form, data={"role": "host"}).status_code == 422
    assert visitor.post(form, data=good, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert visitor.post(form, data=good).status_code == 303
    visitor.cookies = cookies
    assert visitor.post(form, data=good).status_code == 401


def test_a_session_expires_and_its_token_is_pruned_in_time(site, visitor):
    visitor.get(back_from_provider(visitor, {"sub": "fleet"}))
    assert visitor.get("/events").status_code == 200
    age = "UPDATE tokens SET expires_at = expires_at - 8 * 86400"
    site.database.run(lambda tx: tx.execute(age))
    assert "has expired" in visitor.get("/events").text
    site.database.run(retention.prune, Settings(database_url=""))
    assert [token.subject for token in site.admin.tokens.list(ended=True)] == [None]


def test_sessions_and_tokens_outlive_the_provider(site, visitor):
    visitor.get(back_from_provider(visitor, {"sub": "fleet"}))
    unfinished = back_from_provider(visitor, {"sub": "fleet"})
    # This ends the provider, so it is the module's last test.
    site.provider.kill()
    site.provider.wait()
    answer = visitor.get(unfinished)
    assert (answer.status_code, "cannot be used" in answer.text) == (503, True)
    assert visitor.get("/events").status_code == 200
