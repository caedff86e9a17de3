"""Which secrets there are. Their values are never read here."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.secrets import SecretView
from ..db import Transaction
from ..db.paging import Page, Where, merge_pages, select_page
from ..directory import homes

_LATEST = """SELECT DISTINCT ON (entitlement, name)
    entitlement, name, version, author, created_at AS updated_at FROM secrets"""
_ORDER = "entitlement, name, version DESC"


def list_secrets(
    tx: Transaction,
    caller: Caller,
    *,
    entitlement: str | None = None,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[SecretView]:
    caller.require_reader(entitlement)
    where = Where().given("entitlement = {}", entitlement or caller.entitlement)
    where.given("(entitlement, name) > (split_part({}, '/', 1), split_part({}, '/', 2))", after)
    pages = [
        select_page(each, SecretView, _LATEST, where, _ORDER, limit, lambda s: "/".join(_key(s)))
        for each in homes.of_team(tx, entitlement or caller.entitlement)
    ]
    return merge_pages(tx, pages, _key, limit)


def _key(secret: SecretView) -> tuple[str, str]:
    return secret.entitlement, secret.name


def get_secret(tx: Transaction, caller: Caller, entitlement: str, name: str) -> SecretView:
    caller.require_reader(entitlement)
    where = Where().given("entitlement = {}", entitlement).given("name = {}", name)
    query = f"{_LATEST} WHERE {where} ORDER BY {_ORDER}"
    for secret in homes.of_entitlement(tx, entitlement).select(
        SecretView, query, **where.parameters
    ):
        return secret
    raise NotFound(f"entitlement {entitlement} has no secret {name}")
