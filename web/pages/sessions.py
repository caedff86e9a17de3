"""The sign-in cookie, and the CSRF token (`proof`) that every form carries.

The cookie holds a token's id but not its secret, so it cannot be used on the API or the gateway.
"""

import secrets
from hashlib import sha256
from typing import NamedTuple

from fastapi import Request, Response
from itsdangerous import BadData, Signer, TimestampSigner

from ...schemas.errors import Forbidden
from ..signing import SigningKeys

LIFETIME = 12 * 3600


class SignedIn(NamedTuple):
    token_id: str
    nonce: str


def _cookies(keys: bytes | list[bytes]) -> TimestampSigner:
    return TimestampSigner(keys, salt="pages/cookie", digest_method=sha256)


def _forms(keys: bytes | list[bytes]) -> Signer:
    return Signer(keys, salt="pages/form", digest_method=sha256)


def _cookie_name(key: bytes) -> str:
    # Browsers share cookies between ports, so two installations on one machine need two names.
    return f"tw_session_{_forms(key).get_signature('cookie name').decode()[:8]}"


def is_https(request: Request) -> bool:
    return "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))


class Sessions:
    def __init__(self, keys: SigningKeys) -> None:
        self._keys = keys

    @property
    def cookie(self) -> str:
        return _cookie_name(self._keys.in_use)

    def sign(self, token_id: str) -> str:
        return _cookies(self._keys.in_use).sign(f"{token_id}.{secrets.token_hex(12)}").decode()

    def verify(self, cookie: str) -> SignedIn | None:
        try:
            text = _cookies(self._keys.accepted).unsign(cookie, LIFETIME).decode()
        except BadData:
            return None
        return SignedIn(*text.split("."))

    def begin(self, request: Request, response: Response, token_id: str) -> None:
        self.end(request, response)
        response.set_cookie(
            self.cookie,
            self.sign(token_id),
            max_age=LIFETIME,
            httponly=True,
            # Strict would show the sign-in form to whoever follows a link from an alert.
            samesite="lax",
            secure=is_https(request),
        )

    def end(self, request: Request, response: Response) -> None:
        for name in self._cookies_of(request):
            response.delete_cookie(name)

    def find(self, request: Request) -> SignedIn | None:
        sessions = (self.verify(request.cookies[name]) for name in self._cookies_of(request))
        return next(filter(None, sessions), None)

    def _cookies_of(self, request: Request) -> list[str]:
        return [name for name in map(_cookie_name, self._keys.accepted) if name in request.cookies]

    def form_proof(self, session: SignedIn) -> str:
        return _forms(self._keys.in_use).get_signature(".".join(session)).decode()

    def require_proof(self, session: SignedIn, proof: object) -> None:
        given = str(proof).encode(errors="replace")
        if not _forms(self._keys.accepted).verify_signature(".".join(session), given):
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
