"""Secrets can be set, listed and deleted, but not read."""

from typing import Annotated

from fastapi import APIRouter, Query

from ...activities import job_commands
from ...schemas.errors import Conflict
from ...schemas.units import Name
from ...schemas.views.common import DEFAULT_PAGE, Deleted
from ...schemas.views.secrets import (
    Rekeyed,
    SecretSet,
    SecretsSet,
    SecretView,
    SetSecret,
    SetSecrets,
)
from ...store.directory import key_holders
from ...store.shard import rekey, secrets
from ...store.views import secrets as views
from .common import PAGED, AfterName, Limit, NamePath, Session, SessionDep

router = APIRouter(prefix="/secrets", tags=["secrets"])

_Owner = Annotated[Name | None, Query(description="Default: the token's own, or `default`.")]


def _owner(session: Session, entitlement: str | None) -> str:
    return entitlement or session.caller.entitlement or "default"


@router.get("", responses=PAGED)
async def list_secrets(
    session: SessionDep,
    entitlement: str | None = None,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[SecretView]:
    return await session.page(views.list_secrets, entitlement=entitlement, after=after, limit=limit)


@router.post("")
async def set_secrets(
    session: SessionDep, body: SetSecrets, entitlement: _Owner = None
) -> SecretsSet:
    """Sets all of them or none. Each job that uses any gets one rollout."""
    owner, key = _owner(session, entitlement), session.services.settings.secret_key
    rollouts = await session.change(job_commands.set_secrets, key, owner, body.values)
    shown = [await session.read(views.get_secret, owner, name) for name in body.values]
    return SecretsSet(secrets=shown, rollouts=rollouts)


@router.post("/rekey")
async def rekey_secrets(session: SessionDep) -> Rekeyed:
    """Retires `TW_OLD_SECRET_KEY`, and encrypts some values again. Repeat while `more` is true."""
    session.caller.require_admin("change the key")
    if not (key := session.services.settings.secret_key):
        raise Conflict("the server has no TW_SECRET_KEY, so there is no key to change")
    await session.change(key_holders.retire_old_key, key)
    return await session.change(rekey.step, key)


@router.put("/{secret}")
async def set_secret(
    session: SessionDep, secret: NamePath, body: SetSecret, entitlement: _Owner = None
) -> SecretSet:
    """A new value starts a rollout of each job that uses the secret."""
    owner, key = _owner(session, entitlement), session.services.settings.secret_key
    rollouts = await session.change(job_commands.set_secrets, key, owner, {secret: body.value})
    return SecretSet(**dict(await session.read(views.get_secret, owner, secret)), rollouts=rollouts)


@router.delete("/{secret}")
async def delete_secret(
    session: SessionDep, secret: NamePath, entitlement: _Owner = None
) -> Deleted:
    await session.change(secrets.delete_secret, _owner(session, entitlement), secret)
    return Deleted(kind="secret", name=secret)
