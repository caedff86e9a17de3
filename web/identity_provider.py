"""The OpenID Connect provider: the code flow with PKCE. Authlib checks the ID token."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from authlib.integrations.base_client import OAuthError
from authlib.integrations.starlette_client import OAuth
from joserfc.errors import JoseError

from ..schemas.errors import BadInput, Unauthenticated, Unavailable
from ..schemas.people import Person, person_of
from ..schemas.settings import Settings

log = logging.getLogger(__name__)

_TIMEOUT = 10.0


class IdentityProvider:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        try:
            trusted = ssl.create_default_context(cafile=settings.oidc_ca_file)
        except OSError as error:
            raise BadInput(f"TW_OIDC_CA_FILE cannot be used: {error.strerror}") from None
        secret, issuer = settings.oidc_client_secret, settings.oidc_issuer.rstrip("/")
        self._client: Any = OAuth().register(
            "provider",
            client_id=settings.oidc_client_id,
            client_secret=secret.get_secret_value() if secret else None,
            server_metadata_url=f"{issuer}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.oidc_scopes.split()])),
                "code_challenge_method": "S256",
                "timeout": _TIMEOUT,
                "verify": trusted,
            },
        )

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except (OAuthError, JoseError) as error:
            log.warning("a sign-in failed: %r", error)
            raise Unauthenticated(f"signing in through the provider failed: {error}") from None
        except Exception as error:
            # An answer of the wrong shape can raise nearly anything inside the library.
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            message = f"the provider at {self._settings.oidc_issuer} cannot be used ({cause})"
            log.warning("%s", message)
            raise Unavailable(message) from None

    async def address(self, redirect_url: str, state: str, nonce: str, verifier: str) -> str:
        """Where to send the browser."""
        with self._reporting_failures():
            made = await self._client.create_authorization_url(
                redirect_url, state=state, nonce=nonce, code_verifier=verifier
            )
        return str(made["url"])

    async def identify(self, redirect_url: str, code: str, nonce: str, verifier: str) -> Person:
        settings, client = self._settings, self._client
        with self._reporting_failures():
            token = await client.fetch_access_token(redirect_url, code=code, code_verifier=verifier)
            if "id_token" not in token:
                raise OAuthError("no_id_token", "its answer has no ID token")
            metadata = await client.load_server_metadata()
            expected = {"iss": metadata["issuer"], "aud": settings.oidc_client_id}
            checks = {name: {"essential": True, "value": each} for name, each in expected.items()}
            claims = token["userinfo"] = await client.parse_id_token(token, nonce, checks)
            # Some providers keep the ID token small, and give the other claims only when asked.
            wanted = (settings.oidc_name_claim, settings.oidc_groups_claim)
            if "userinfo_endpoint" in metadata and not all(
                name in claims or name.partition(".")[0] in claims for name in wanted
            ):
                more = await client.userinfo(token=token)
                if more.get("sub") != claims["sub"]:
                    raise OAuthError("invalid_userinfo", "the user info is someone else's")
                claims = {**more, **claims}
        return person_of(claims, *wanted, settings.oidc_roles)
