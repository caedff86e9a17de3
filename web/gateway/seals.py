"""Signs Temporal's task and page tokens, because Temporal does not check who presents one."""

import hmac
import json

from ...schemas.errors import Forbidden
from ..signing import SigningKeys

_DIGEST = "sha256"
_SEAL_BYTES = 32


class Seals:
    def __init__(self, keys: SigningKeys) -> None:
        self._keys = keys

    def seal(self, token: bytes, *scope: str) -> bytes:
        """An empty token means "no task" or "no more pages", so it stays empty."""
        return _sign(self._keys.in_use, token, scope) + token if token else b""

    def unseal(self, sealed: bytes, *scope: str) -> bytes:
        seal, token = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
        expected = (_sign(key, token, scope) for key in self._keys.accepted)
        if not any(hmac.compare_digest(seal, each) for each in expected):
            raise Forbidden(f"this {scope[0]} token was not handed out for this use")
        return token


def _sign(secret: bytes, token: bytes, scope: tuple[str, ...]) -> bytes:
    # Derive a separate key, because the same secret has other uses.
    key = hmac.digest(secret, b"opentwine gateway seals", _DIGEST)
    return hmac.digest(key, json.dumps(scope).encode() + token, _DIGEST)
