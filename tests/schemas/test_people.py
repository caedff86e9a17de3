"""From a provider's claims to a name and roles."""

import pytest

from opentwine.schemas.errors import BadInput, Forbidden
from opentwine.schemas.people import Grant, person_of
from opentwine.workers.settings import read_settings

ROLES = {
    "sre": ["admin"],
    "shop": ["operator:shop", "reader:bank"],
    "staff": ["reader"],
    "a@example.com": ["operator"],
}


def person(groups_claim="groups", **claims):
    return person_of({"sub": "id-1"} | claims, "email", groups_claim, ROLES)


@pytest.mark.parametrize(
    ("claim", "claims", "grants"),
    [
        ("groups", {"groups": ["staff", "sre", "shop"]}, "admin"),
        ("groups", {"groups": ["shop", "shop", "other", 7, None]}, "operator:shop reader:bank"),
        ("groups", {"groups": ["shop", "staff"]}, "operator:shop reader"),
        ("groups", {"groups": "staff"}, "reader"),
        ("realm.roles", {"realm": {"roles": ["sre"]}}, "admin"),
        ("https://example.com/roles", {"https://example.com/roles": ["sre"]}, "admin"),
        ("email", {"email": "a@example.com"}, "operator"),
    ],
)
def test_a_person_gets_the_strongest_roles_of_their_groups(claim, claims, grants):
    assert " ".join(map(str, person(claim, **claims).grants)) == grants


@pytest.mark.parametrize(
    ("claim", "claims"),
    [
        ("groups", {}),
        ("groups", {"groups": ["SRE", "sre ", "admin"]}),
        ("groups", {"groups": "not-sre"}),
        ("groups", {"groups": {"sre": True}}),
        ("realm.roles", {"realm": "sre"}),
        ("email", {"email": "a@example.com", "email_verified": False}),
        ("email", {"email": "a@example.com", "email_verified": "false"}),
    ],
)
def test_without_a_known_group_there_is_no_role(claim, claims):
    with pytest.raises(Forbidden, match="no group of id-1"):
        person(claim, **claims)


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        ({"email": "b@example.com"}, "b@example.com"),
        ({"email": "b@example.com", "email_verified": False}, "id-1"),
        ({"email": ""}, "id-1"),
        ({"email": "é\0\n\ud800"}, "é\ufffd\ufffd\ufffd"),
        ({"email": "x" * 500}, "x" * 100),
    ],
)
def test_a_name_is_safe_to_store_and_show(claims, name):
    assert person(groups=["sre"], **claims).name == name


def test_a_person_may_ask_for_less_than_they_have_and_never_more():
    member = person(groups=["shop"])
    member.require(Grant.parse("reader:shop"))
    for text in ("admin", "operator", "reader", "operator:bank", "reader:other"):
        with pytest.raises(Forbidden, match="only as operator:shop, reader:bank"):
            member.require(Grant.parse(text))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("TW_OIDC_ROLES", '{"a": "admin:shop"}', "TW_OIDC_ROLES: a: .*is not admin, operator"),
        ("TW_OIDC_ROLES", '{"a": ["host"]}', "is not admin, operator"),
        ("TW_OIDC_ROLES", '{"a": "operator:"}', "TW_OIDC_ROLES: a"),
        ("TW_OIDC_ROLES", "a=admin", "TW_OIDC_ROLES is not JSON"),
        ("TW_OIDC_CLIENT_ID", "", "set all of"),
        ("TW_OIDC_ISSUER", "http://id.example.com", "like https://"),
        ("TW_OIDC_ISSUER", "id.example.com", "like https://"),
        ("TW_PUBLIC_URL", "tw.example.com", "TW_PUBLIC_URL"),
    ],
)
def test_a_wrong_setting_is_named(monkeypatch, name, value, cause):
    monkeypatch.setenv("TW_OIDC_ISSUER", "https://id.example.com")
    monkeypatch.setenv("TW_OIDC_CLIENT_ID", "tw")
    monkeypatch.setenv("TW_OIDC_ROLES", '{"a": "reader:shop"}')
    assert read_settings(database_url="").oidc_roles == {"a": ["reader:shop"]}
    monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=cause):
        read_settings(database_url="")
