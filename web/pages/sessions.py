"""The sign-in cookie, and the CSRF token (`proof`) that every form carries.

The cookie holds a token's id but not its secret, so it cannot be used on the API or the gateway.
"""

import secrets
from hashlib import sha256
from typing import NamedTuple

from fastapi import Request, Response
from itsdangerous import BadData, Signer, TimestampSigner
from pydantic import SecretStr

from ...schemas.errors import Forbidden

LIFETIME = 12 * 3600


class SignedIn(NamedTuple):
    token_id: str
    nonce: str


class Sessions:
    def __init__(self, secret_key: SecretStr | None) -> None:
        key = secret_key.get_secret_value().encode() if secret_key else secrets.token_bytes()
        self._cookies = TimestampSigner(key, salt="pages/cookie", digest_method=sha256)
        self._forms = Signer(key, salt="pages/form", digest_method=sha256)
        # Browsers share cookies between ports, so two installations on one machine need two names.
        self.cookie = f"tw_session_{self._forms.get_signature('cookie name').decode()[:8]}"

    def sign(self, token_id: str) -> str:
        return self._cookies.sign(f"{token_id}.{secrets.token_hex(12)}").decode()

    def verify(self, cookie: str) -> SignedIn | None:
        try:
            return SignedIn(*self._cookies.unsign(cookie, LIFETIME).decode().split("."))
        except BadData:
            return None

    def begin(self, request: Request, response: Response, token_id: str) -> None:
        response.set_cookie(
            self.cookie,
            self.sign(token_id),
            max_age=LIFETIME,
            httponly=True,
            # Strict would show the sign-in form to whoever follows a link from an alert.
            samesite="lax",
            secure="https" in (request.url.scheme, request.headers.get("x-forwarded-proto")),
        )

    def find(self, request: Request) -> SignedIn | None:
        return self.verify(request.cookies.get(self.cookie, ""))

    def form_proof(self, session: SignedIn) -> str:
        return self._forms.get_signature(".".join(session)).decode()

    def require_proof(self, session: SignedIn, proof: object) -> None:
        if not self._forms.verify_signature(".".join(session), str(proof).encode(errors="replace")):
            raise Forbidden(
                "this form is not from your current session, so nothing was changed. "
                "Open the page again"
            )


def require_same_origin(request: Request) -> None:
    """This also protects the sign-in form, which has no session and so no CSRF token."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        own = site in ("same-origin", "none")
    else:
        own = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not own:
        raise Forbidden("this form was sent from another site, so nothing was changed")
