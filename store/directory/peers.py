"""The other regions that this one may roll jobs out to."""

import ssl
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ...schemas.access import Caller
from ...schemas.addresses import is_loopback
from ...schemas.errors import BadInput, Conflict, NotFound, Unavailable
from ...schemas.messages.regions import AddPeer, RegionView
from ...schemas.settings import Settings
from ...schemas.tables.regions import Peer
from ..db import Transaction, encryption
from . import tokens


@dataclass(frozen=True)
class Access:
    url: str
    authority: str
    token: str = field(repr=False)


def add(
    tx: Transaction, caller: Caller, settings: Settings, name: str, request: AddPeer
) -> RegionView:
    """Adding it again replaces its address and token."""
    caller.require_admin("add a region")
    if name == settings.region:
        raise BadInput(f"{name} is this region's own name (TW_REGION), and needs no adding")
    url = ",".join(_checked(each.strip(), settings) for each in request.url.split(","))
    token = request.token.get_secret_value().strip()
    if not tokens.FORM.fullmatch(token):
        raise BadInput(f"that is not a token: make one in {name} with `tw token create`")
    if request.authority:
        try:
            ssl.create_default_context(cadata=request.authority)
        except (ssl.SSLError, TypeError, ValueError):
            raise BadInput("the authority is not a certificate in PEM form") from None
    sealed = encryption.seal(tx, settings.secret_key, label(name, url), token)
    row = {"name": name, "url": url, "sealed_token": sealed, "authority": request.authority}
    tx.upsert(Peer, [row | {"author": caller.name, "created_at": tx.now}])
    tx.record("region.added", f"added the region {name} at {url}", author=caller.name)
    return next(each for each in list_regions(tx, caller, settings.region) if each.name == name)


def _checked(url: str, settings: Settings) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid or not parts.hostname or parts.username or parts.query or parts.fragment:
        raise BadInput("a region's address looks like https://tw.west.example.com:7700")
    if parts.scheme == "http" and not settings.allow_plaintext and not is_loopback(parts.hostname):
        raise BadInput(
            f"the token would reach {url} unencrypted: use https, or set TW_ALLOW_PLAINTEXT=true"
        )
    return url.rstrip("/")


def label(name: str, url: str) -> bytes:
    # The label is authenticated, so the token cannot be redirected to another address.
    return f"region {name} {url}".encode()


def remove(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("remove a region")
    if job := tx.value(
        "SELECT job FROM global_rollouts WHERE ended_at IS NULL AND journey -> 'regions' @> "
        "jsonb_build_array(jsonb_build_object('region', %(name)s::text))",
        name=name,
    ):
        raise Conflict(f"job {job} is rolling through {name}: wait, or `tw region cancel {job}`")
    if not tx.execute("DELETE FROM peers WHERE name = %(name)s", name=name):
        raise NotFound(f"no region {name} has been added")
    tx.record("region.removed", f"removed the region {name}", author=caller.name)


def list_regions(tx: Transaction, caller: Caller, local: str) -> list[RegionView]:
    caller.require_reader()
    query = "SELECT name, false AS local, url, author, created_at FROM peers ORDER BY name"
    return [RegionView(name=local, local=True), *tx.select(RegionView, query)]


def access_to(tx: Transaction, settings: Settings, name: str) -> Access:
    peer = tx.get(Peer, name)
    if peer is None:
        raise Unavailable(f"it is not known here: `tw region add {name}`")
    key = settings.secret_key
    token = key and encryption.unseal(key, label(name, peer.url), peer.sealed_token)
    if not token:
        raise Unavailable("the scheduler's TW_SECRET_KEY is not the one that it was added with")
    return Access(peer.url, peer.authority, token)
