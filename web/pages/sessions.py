"""The sign-in cookie, and the proof that a form came from one of these pages.

The cookie names a token and holds none of its secret, so it opens neither the API nor the gateway.
"""

import hmac
import secrets
import time
from typing import NamedTuple

from fastapi import Request, Response
from pydantic import SecretStr

from ...schemas.errors import Forbidden

LIFETIME = 12 * 3600


class SignedIn(NamedTuple):
    token_id: str
    nonce: str


class Sessions:
    def __init__(self, secret_key: SecretStr | None) -> None:
        self._key = secret_key.get_secret_value().encode() if secret_key else secrets.token_bytes()
        # Browsers share cookies between ports: two installations on one machine need two names.
        self.cookie = f"tw_session_{self._sign('name', '')[:8]}"

    def _sign(self, purpose: str, text: str) -> str:
        message = f"pages/{purpose}/{text}".encode(errors="replace")
        return hmac.new(self._key, message, "sha256").hexdigest()

    def seal(self, token_id: str, now: float) -> str:
        claim = f"{token_id}.{secrets.token_hex(12)}.{int(now) + LIFETIME}"
        return f"{claim}.{self._sign('cookie', claim)}"

    def unseal(self, cookie: str, now: float) -> SignedIn | None:
        claim, _, signature = cookie.rpartition(".")
        if not _same(signature, self._sign("cookie", claim)):
            return None
        token_id, nonce, expires = claim.split(".")
        return SignedIn(token_id, nonce) if now < int(expires) else None

    def begin(self, request: Request, response: Response, token_id: str) -> None:
        response.set_cookie(
            self.cookie,
            self.seal(token_id, time.time()),
            max_age=LIFETIME,
            httponly=True,
            # Strict would show the sign-in form to whoever follows a link from an alert.
            samesite="lax",
            secure="https" in (request.url.scheme, request.headers.get("x-forwarded-proto")),
        )

    def find(self, request: Request) -> SignedIn | None:
        return self.unseal(request.cookies.get(self.cookie, ""), time.time())

    def form_proof(self, session: SignedIn) -> str:
        return self._sign("form", ".".join(session))

    def require_proof(self, session: SignedIn, proof: object) -> None:
        if not _same(str(proof), self.form_proof(session)):
            raise Forbidden(
                "this form is not from your present session, so nothing was changed. "
                "Open the page again"
            )


def require_same_origin(request: Request) -> None:
    """Also covers the sign-in form, which has no session to prove anything with."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        own = site in ("same-origin", "none")
    else:
        own = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not own:
        raise Forbidden("this form was sent from another site, so nothing was changed")


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
