"""Encrypts values that the database must not hold in the clear."""

import base64
import os
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import SecretStr

from ...schemas.errors import Conflict

_NONCE_BYTES = 12


def _cipher(key: SecretStr | None) -> AESGCM:
    if key is None:
        raise Conflict("secrets need TW_SECRET_KEY to be set, the same on every server")
    return AESGCM(sha256(b"opentwine secrets\0" + key.get_secret_value().encode()).digest())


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
