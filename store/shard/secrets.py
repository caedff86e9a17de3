"""Secrets, encrypted at rest. Values leave the database only for the agent that runs their task."""

import base64
import os
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import SecretStr

from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, NotFound, Unavailable
from ...schemas.messages.rollout import Submission
from ...schemas.tables.control import Secret
from ...schemas.tables.fleet import Entitlement
from .. import rollouts
from ..db.database import Transaction
from .jobs import require_job

MAX_SECRET_BYTES = 64 * 1024
_NONCE_BYTES = 12


def _cipher(key: SecretStr | None) -> AESGCM:
    if key is None:
        raise Conflict("secrets need TW_SECRET_KEY to be set, the same on every server")
    return AESGCM(sha256(b"opentwine secrets\0" + key.get_secret_value().encode()).digest())


def _label(secret: Secret) -> bytes:
    # Bound into the encryption, so that a value cannot be moved to another team's row.
    return f"{secret.entitlement}/{secret.name}/{secret.version}".encode()


def seal(key: SecretStr | None, label: bytes, value: str) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    sealed = _cipher(key).encrypt(nonce, value.encode(errors="replace"), label)
    return base64.b64encode(nonce + sealed).decode()


def unseal(key: SecretStr | None, label: bytes, text: str) -> str | None:
    """None if it was sealed with another key or label."""
    sealed = base64.b64decode(text)
    try:
        return _cipher(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label).decode()
    except InvalidTag:
        return None


def read_secret(
    tx: Transaction, key: SecretStr | None, entitlement: str, name: str, version: int
) -> str:
    secret = tx.get(Secret, (entitlement, name, version))
    if secret is None:
        raise NotFound(f"the secret {name} of entitlement {entitlement} has been deleted")
    value = unseal(key, _label(secret), secret.sealed)
    if value is None:
        raise Unavailable(f"TW_SECRET_KEY is not the key that the secret {name} was set with")
    return value


def set_secret(
    tx: Transaction, caller: Caller, key: SecretStr | None, entitlement: str, name: str, value: str
) -> list[Submission]:
    """Returns the rollouts of the jobs that use it. Setting the same value again starts none."""
    caller.require_manager(entitlement)
    if "\0" in value or len(value.encode(errors="replace")) > MAX_SECRET_BYTES:
        raise BadInput(f"a secret is text of up to {MAX_SECRET_BYTES} bytes, without NUL")
    users = [require_job(tx, caller, job, manage=True) for job in _users(tx, entitlement, name)]
    if tx.get(Entitlement, entitlement, lock=True) is None:
        raise NotFound(f"there is no entitlement {entitlement}")
    latest = tx.value(
        "SELECT max(version) FROM secrets WHERE entitlement = %(entitlement)s AND name = %(name)s",
        entitlement=entitlement,
        name=name,
    )
    if latest and _holds(tx, key, entitlement, name, latest, value):
        return []
    secret = Secret(
        entitlement=entitlement, name=name, version=(latest or 0) + 1, sealed="", author=caller.name
    )
    secret.sealed = seal(key, _label(secret), value)
    tx.save(secret)
    tx.record("secret.set", f"set the secret {name}", author=caller.name, entitlement=entitlement)
    return [rollouts.renew(tx, caller, job, f"the secret {name} changed") for job in users]


def _holds(
    tx: Transaction, key: SecretStr | None, entitlement: str, name: str, version: int, value: str
) -> bool:
    try:
        return read_secret(tx, key, entitlement, name, version) == value
    except Unavailable:
        # Setting it anew is how a lost key is recovered from.
        return False


def delete_secret(tx: Transaction, caller: Caller, entitlement: str, name: str) -> None:
    caller.require_manager(entitlement)
    if users := _users(tx, entitlement, name, running_too=True):
        raise Conflict(f"job {users[0]} still uses the secret {name}")
    if not tx.execute(
        "DELETE FROM secrets WHERE entitlement = %(entitlement)s AND name = %(name)s",
        entitlement=entitlement,
        name=name,
    ):
        raise NotFound(f"entitlement {entitlement} has no secret {name}")
    tx.record(
        "secret.deleted", f"deleted the secret {name}", author=caller.name, entitlement=entitlement
    )


def _users(tx: Transaction, entitlement: str, name: str, *, running_too: bool = False) -> list[str]:
    return tx.values(
        """SELECT DISTINCT j.name FROM jobs j JOIN revisions r ON r.job = j.name
        WHERE j.entitlement = %(entitlement)s AND j.goal != 'delete'
            AND r.secret_versions ? %(name)s AND (r.number = j.revision OR (%(running)s AND EXISTS (
                SELECT FROM tasks t WHERE t.job = j.name AND t.revision = r.number)))
        ORDER BY j.name""",
        entitlement=entitlement,
        name=name,
        running=running_too,
    )
