"""A controller's `tls` and `auth`, with the values of the secrets that they name."""

import base64
import re
import ssl
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from ...schemas.controller import Controller as Settings
from ...schemas.controller import Tls


class BadSecret(Exception):
    """A secret's value cannot be used. The message names the secret, and never has the value."""


@dataclass(frozen=True)
class Credentials:
    """With no arguments: no TLS, and no login."""

    tls: Tls | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    # The values of the secrets that `tls` names.
    pems: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, settings: Settings, secrets: Mapping[str, str]) -> Self:
        auth = settings.auth
        if auth is None:
            return cls(settings.tls, pems=secrets)
        password, token = secrets.get(auth.password or ""), secrets.get(auth.token or "")
        return cls(settings.tls, auth.user, password, token, secrets)

    def authorization(self) -> str | None:
        """The value of HTTP's header of that name."""
        if self.user is not None:
            return "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        if self.token is None:
            return None
        if not re.fullmatch("[!-~]+", self.token.strip()):
            raise BadSecret("the secret in auth.token must be one word of printable ASCII")
        return f"Bearer {self.token.strip()}"

    @cached_property
    def context(self) -> ssl.SSLContext:
        tls, context = self.tls or Tls(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if tls.ca:
            try:
                # Bundles have comments, which may not be ASCII.
                context.load_verify_locations(cadata=re.sub(r"[^\0-~]", "", self.pems[tls.ca]))
            except (ssl.SSLError, ValueError, TypeError):
                raise BadSecret(f"the secret {tls.ca} is not a certificate in PEM") from None
        elif self.tls:
            context.load_default_certs()
        if tls.cert and tls.key:
            # Python loads a key only from a file. Only this user can read this one.
            with tempfile.NamedTemporaryFile() as file:
                file.write(f"{self.pems[tls.cert]}\n{self.pems[tls.key]}\n".encode())
                file.flush()
                try:
                    # Without a password, OpenSSL would ask for one on the terminal.
                    context.load_cert_chain(file.name, password="")
                except ssl.SSLError:
                    raise BadSecret(
                        f"the secrets {tls.cert} and {tls.key} are not a certificate and its "
                        "unencrypted key, in PEM"
                    ) from None
        return context
