"""Secrets, encrypted at rest. Values leave the database only for the job that uses them."""

from collections.abc import Collection

from pydantic import SecretStr

from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, NotFound, Unavailable
from ...schemas.tables.control import Secret
from ...schemas.tables.fleet import Entitlement
from ..db import Transaction
from ..db.encryption import seal, unseal
from ..directory import shards
from . import region_copies
from .volume_work import repository_of

MAX_SECRET_BYTES = 64 * 1024


def label(secret: Secret) -> bytes:
    # The label is authenticated, so a value cannot be copied to another team's row.
    return f"{secret.entitlement}/{secret.name}/{secret.version}".encode()


def read_secret(
    tx: Transaction, key: SecretStr | None, entitlement: str, name: str, version: int
) -> str:
    secret = tx.get(Secret, (entitlement, name, version))
    if secret is None:
        raise NotFound(f"the secret {name} of entitlement {entitlement} has been deleted")
    value = unseal(key, label(secret), secret.sealed)
    if value is None:
        raise Unavailable(f"TW_SECRET_KEY is not the key that the secret {name} was set with")
    return value


def latest_version(tx: Transaction, entitlement: str, name: str) -> int:
    """0 if there is no such secret."""
    query = "SELECT max(version) FROM secrets WHERE entitlement = %(owner)s AND name = %(name)s"
    return tx.value(query, owner=entitlement, name=name) or 0


def read_latest(tx: Transaction, key: SecretStr | None, entitlement: str, name: str) -> str:
    if not (version := latest_version(tx, entitlement, name)):
        command = f"tw secret set {name} --entitlement {entitlement}"
        raise NotFound(f"entitlement {entitlement} has no secret {name}; set it with `{command}`")
    return read_secret(tx, key, entitlement, name, version)


def lock(tx: Transaction, *, shared: bool = False) -> None:
    """Take it before any job's lock. Commands hold it shared, so none misses a new value."""
    tx.lock("secrets", shared=shared)


def lock_for_change(tx: Transaction, entitlement: str) -> Transaction:
    """Returns the transaction in which to change the entitlement's secrets."""
    tx = region_copies.store_for_changes(tx, entitlement)
    lock(tx)
    shards.require_unfrozen(tx, entitlement)
    return tx


def add_version(
    tx: Transaction, caller: Caller, key: SecretStr | None, entitlement: str, name: str, value: str
) -> bool:
    """Returns False if the secret has this value already."""
    if "\0" in value or len(value.encode(errors="replace")) > MAX_SECRET_BYTES:
        raise BadInput(f"a secret is text of up to {MAX_SECRET_BYTES} bytes, without NUL")
    if tx.get(Entitlement, entitlement) is None:
        raise NotFound(f"there is no entitlement {entitlement}")
    latest = latest_version(tx, entitlement, name)
    if latest and _has_value(tx, key, entitlement, name, latest, value):
        return False
    secret = Secret(
        entitlement=entitlement, name=name, version=latest + 1, sealed="", author=caller.name
    )
    secret.sealed = seal(tx, key, label(secret), value)
    tx.insert(Secret, [secret])
    tx.record("secret.set", f"set the secret {name}", author=caller.name, entitlement=entitlement)
    return True


def _has_value(
    tx: Transaction, key: SecretStr | None, entitlement: str, name: str, version: int, value: str
) -> bool:
    try:
        return read_secret(tx, key, entitlement, name, version) == value
    except Unavailable:
        # The key has changed. Setting the secret again must work, since that is how to recover.
        return False


def delete_secret(tx: Transaction, caller: Caller, entitlement: str, name: str) -> None:
    caller.require_manager(entitlement)
    tx = lock_for_change(tx, entitlement)
    if jobs := users(tx, entitlement, [name]):
        raise Conflict(f"job {jobs[0]} still uses the secret {name}")
    if (backups := repository_of(tx, entitlement)) and name in backups.secrets.values():
        raise Conflict(f"the backups of entitlement {entitlement} need the secret {name}")
    if not remove(tx, entitlement, name):
        raise NotFound(f"entitlement {entitlement} has no secret {name}")
    tx.record(
        "secret.deleted", f"deleted the secret {name}", author=caller.name, entitlement=entitlement
    )


def remove(tx: Transaction, entitlement: str, name: str | None = None) -> bool:
    """Deletes this secret, or else all of the entitlement's. Returns whether there was any."""
    names = tx.values(
        "DELETE FROM secrets WHERE entitlement = %(entitlement)s "
        "AND name = coalesce(%(name)s, name) RETURNING name",
        entitlement=entitlement,
        name=name,
    )
    # A later secret of the name counts its versions from 1 again. No secret has version 0, so a
    # revert to one of these revisions takes the newest value.
    for each in sorted(set(names)):
        tx.execute(
            "UPDATE revisions "
            "SET secret_versions = jsonb_set(secret_versions, ARRAY[%(name)s], '0') "
            "WHERE secret_versions ? %(name)s AND spec ->> 'entitlement' = %(entitlement)s",
            entitlement=entitlement,
            name=each,
        )
    return bool(names)


def users(tx: Transaction, entitlement: str, names: Collection[str]) -> list[str]:
    """The jobs whose tasks or controller use any of these secrets, or may yet."""
    return tx.values(
        """SELECT DISTINCT j.name FROM jobs j JOIN revisions r ON r.job = j.name
        WHERE j.entitlement = %(entitlement)s AND j.goal != 'delete'
            AND (r.secret_versions ?| %(names)s OR %(names)s::text[] && ARRAY[
                r.spec #>> '{controller,tls,ca}', r.spec #>> '{controller,tls,cert}',
                r.spec #>> '{controller,tls,key}', r.spec #>> '{controller,auth,password}',
                r.spec #>> '{controller,auth,token}'])
            AND (r.number IN (j.revision, j.stable_revision)
                OR r.number = (SELECT fallback_revision FROM rollouts
                    WHERE id = j.rollout_id AND state != 'succeeded')
                OR EXISTS (SELECT FROM tasks t WHERE t.job = j.name AND t.revision = r.number))
        ORDER BY j.name""",
        entitlement=entitlement,
        names=list(names),
    )
