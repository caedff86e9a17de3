"""Encrypts values that the database must not hold in the clear.

A sealed value is `FINGERPRINT:BASE64`. Release 0.1.0 wrote no fingerprint. Every column of sealed
values must be listed in `shard/rekey.py`.
"""

import base64
import os
from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import SecretStr

from ...schemas.errors import Conflict, Unavailable
from ...schemas.keys import all_keys, fingerprint
from .transaction import Transaction

_NONCE_BYTES = 12
_NO_KEY = "secrets need TW_SECRET_KEY to be set, the same on every server"


def _cipher(key: SecretStr) -> AESGCM:
    return AESGCM(sha256(b"opentwine secrets\0" + key.get_secret_value().encode()).digest())


def lock(tx: Transaction, *, shared: bool = True) -> None:
    """Whatever writes sealed values to a store holds this shared, so that a rekey misses none."""
    tx.lock("sealed values", shared=shared)


def key_in_use(tx: Transaction, key: SecretStr | None) -> SecretStr:
    """The old key until a rekey retires it, since some processes may not have the new one yet."""
    if not key:
        raise Conflict(_NO_KEY)
    retired = tx.region.values("SELECT fingerprint FROM retired_keys")
    for each in all_keys(key):
        if fingerprint(each) not in retired:
            return each
    raise Unavailable("this process's TW_SECRET_KEY has been replaced by `tw secret rekey`")


def seal(tx: Transaction, key: SecretStr | None, label: bytes, value: str) -> str:
    """`tx` is the transaction that will write the result."""
    lock(tx)
    return seal_with(key_in_use(tx, key), label, value)


def seal_with(key: SecretStr, label: bytes, value: str) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    sealed = _cipher(key).encrypt(nonce, value.encode(errors="replace"), label)
    return f"{fingerprint(key)}:{base64.b64encode(nonce + sealed).decode()}"


def unseal(key: SecretStr | None, label: bytes, text: str) -> str | None:
    """None if it was sealed with another key or label, or is damaged."""
    if not key:
        raise Conflict(_NO_KEY)
    for each in all_keys(key):
        with suppress(InvalidTag, ValueError):
            sealed = base64.b64decode(text.rpartition(":")[2])
            nonce, content = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
            return _cipher(each).decrypt(nonce, content, label).decode()
    return None
