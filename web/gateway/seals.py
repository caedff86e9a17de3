"""Signs Temporal's task and page tokens, because Temporal does not check who presents one."""

import hmac
import json

from ...schemas.errors import Forbidden

_DIGEST = "sha256"
_SEAL_BYTES = 32


class Seals:
    def __init__(self, secret: bytes) -> None:
        # Derive a separate key, because the same secret has other uses.
        self._key = hmac.digest(secret, b"opentwine gateway seals", _DIGEST)

    def seal(self, token: bytes, *scope: str) -> bytes:
        """An empty token means "no task" or "no more pages", so it stays empty."""
        return self._sign(token, scope) + token if token else b""

    def unseal(self, sealed: bytes, *scope: str) -> bytes:
        seal, token = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
        if not hmac.compare_digest(seal, self._sign(token, scope)):
            raise Forbidden(f"this {scope[0]} token was not handed out for this use")
        return token

    def _sign(self, token: bytes, scope: tuple[str, ...]) -> bytes:
        return hmac.digest(self._key, json.dumps(scope).encode() + token, _DIGEST)
