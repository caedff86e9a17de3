"""The first admin token, and what a join token can and cannot do."""

import secrets

import pytest

from opentwine.schemas.errors import BadInput, Conflict, Unauthenticated
from opentwine.schemas.messages.agent_api import Join
from opentwine.store.broker import first_tokens
from opentwine.store.directory import tokens
from support.tables import table_named


def wish(host):
    return Join(host=host, token=f"twt_{secrets.token_hex(6)}_{secrets.token_hex(24)}")


@pytest.fixture
def tx(database):
    with database.transaction() as transaction:
        yield transaction


def test_a_second_admin_is_bootstrapped_only_on_purpose(tx):
    first = first_tokens.bootstrap(tx, "root", "test", again=False)
    assert tokens.authenticate(tx, first).role == "admin"
    with pytest.raises(Conflict, match="--again"):
        first_tokens.bootstrap(tx, "root", "test", again=False)
    assert first_tokens.bootstrap(tx, "root", "test", again=True) != first


def test_a_join_can_be_repeated_by_its_host_and_by_no_other(tx):
    invitation, joining = tokens.create_token(tx, role="join"), wish("db-1")
    for _ in range(2):
        first_tokens.join(tx, invitation, joining)
    caller = tokens.authenticate(tx, joining.token)
    assert (caller.role, caller.host) == ("host", "db-1")
    with pytest.raises(Conflict, match="db-1 is taken"):
        first_tokens.join(tx, invitation, wish("db-1"))
    with pytest.raises(Conflict, match="in use"):
        first_tokens.join(tx, invitation, Join(host="db-2", token=joining.token))


def test_only_a_name_that_no_agent_uses_can_be_joined(tx):
    invitation = tokens.create_token(tx, role="join")
    for host in (
        {"name": "imported"},
        {"name": "fenced", "agent_id": "1", "fenced": True},
        {"name": "enrolled", "agent_id": "2"},
        {"name": "paper", "kind": "inventory"},
    ):
        tx.insert(table_named("hosts"), [host])
    for free in ("imported", "fenced"):
        first_tokens.join(tx, invitation, wish(free))
    for taken in ("enrolled", "paper"):
        with pytest.raises(Conflict, match="is taken"):
            first_tokens.join(tx, invitation, wish(taken))


def test_a_join_token_is_short_lived_and_good_for_nothing_else(tx):
    invitation = tokens.create_token(tx, role="join")
    with pytest.raises(Unauthenticated, match="only lets a host join"):
        tokens.authenticate(tx, invitation)
    with pytest.raises(Unauthenticated, match="not a join token"):
        first_tokens.join(tx, tokens.create_token(tx, role="reader"), wish("db-1"))
    with pytest.raises(BadInput, match="a day at most"):
        tokens.create_token(tx, role="join", lifetime=2 * 86_400)
    tx.now += 3601
    with pytest.raises(Unauthenticated, match="expired"):
        first_tokens.join(tx, invitation, wish("db-1"))
