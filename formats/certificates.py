"""PEM files for TLS: reading them, checking them, and following their renewal."""

import logging
import ssl
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from ..schemas.errors import BadInput

log = logging.getLogger(__name__)

Built = TypeVar("Built")
Extension = TypeVar("Extension", bound=x509.ExtensionType)

# The files are read again when they are needed, at most once in this many seconds.
RENEWAL_PERIOD = 1.0
_MALFORMED = (
    ValueError,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)
_REMEDY = (
    "Temporal's client, which agents and controllers use, refuses that. Give the server a "
    "certificate that a separate authority has signed, or make the self-signed one with "
    "`openssl req -x509 -addext basicConstraints=critical,CA:FALSE "
    "-addext subjectAltName=DNS:NAME ...`"
)


class Renewed(Generic[Built]):
    """What `build` makes of some PEM files, made again when they change.

    `files` are named by their settings. `build` gets their contents, or None for each that is not
    set, and raises `BadInput` if they are unfit. At first that is passed on. Later the previous
    result stays in use, since a renewal writes the certificate and the key one after the other.
    """

    def __init__(self, files: Mapping[str, Path | None], build: Callable[..., Built]) -> None:
        self._files, self._build = files, build
        self._contents = self._read()
        self._built = build(*self._contents)
        self._read_at, self._complaint = time.monotonic(), ""

    def _read(self) -> list[bytes | None]:
        return [read_pem(setting, path) for setting, path in self._files.items()]

    def current(self) -> Built:
        if time.monotonic() - self._read_at < RENEWAL_PERIOD:
            return self._built
        self._read_at = time.monotonic()
        try:
            if (contents := self._read()) != self._contents:
                self._built, self._contents = self._build(*contents), contents
                log.info("using the renewed %s", ", ".join(k for k, v in self._files.items() if v))
            self._complaint = ""
        except BadInput as error:
            if self._complaint != str(error):
                log.warning("keeping the previous certificate: %s", error)
            self._complaint = str(error)
        return self._built


def read_pem(setting: str, path: Path | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{setting}: cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise BadInput(f"{setting}: {path} is not a PEM file")
    return content


def system_authorities() -> str | None:
    """The file of the authorities that this machine trusts. Some libraries bring their own."""
    return ssl.get_default_verify_paths().cafile


def check_pair(prefix: str, chain: bytes | None, key: bytes | None) -> None:
    """The settings are `prefix` with `_CERT` and with `_KEY`."""
    if not chain and not key:
        return
    if not chain or not key:
        raise BadInput(f"set both {prefix}_CERT and {prefix}_KEY, or neither")
    unfit = f"{prefix}_CERT and {prefix}_KEY are not a PEM certificate and its unencrypted key"
    try:
        public = x509.load_pem_x509_certificates(chain)[0].public_key()
        # That validation takes most of a second for a large key, and the key is our own.
        private = load_pem_private_key(key, None, unsafe_skip_rsa_key_validation=True)
    except (*_MALFORMED, TypeError, UnsupportedAlgorithm):
        raise BadInput(unfit) from None
    if private.public_key() != public:
        raise BadInput(f"{unfit}: the key belongs to another certificate")


def check_gateway_certificate(chain: bytes) -> None:
    """Refuses a certificate that HTTP clients would accept, and Temporal's client would not."""
    try:
        own = x509.load_pem_x509_certificate(chain)
        is_authority, names = _is_authority(own), _names(own)
    except _MALFORMED as error:
        raise BadInput(f"TW_TLS_CERT is malformed: {error}") from None
    if is_authority:
        raise BadInput(f"TW_TLS_CERT is marked as an authority's certificate (CA:TRUE). {_REMEDY}")
    if not names:
        raise BadInput(f"TW_TLS_CERT has no subjectAltName. {_REMEDY}")


def check_authority(setting: str, content: bytes, hosts: Collection[str]) -> None:
    """Refuses a server's own certificate that is marked as an authority's, as is openssl's default.

    It is known by the server's name in it. A bundle may also hold a true authority, and passes.
    """
    try:
        only, *others = x509.load_pem_x509_certificates(content)
        names = _names(only) if _is_authority(only) and not others else set()
    except _MALFORMED:
        # This parser is stricter than those of TLS, which accept some old authorities.
        return
    if names & {host.strip("[]").lower() for host in hosts}:
        raise BadInput(
            f"{setting} is the server's own certificate, and is marked as an authority's "
            f"(CA:TRUE). {_REMEDY}"
        )


def _is_authority(certificate: x509.Certificate) -> bool:
    constraints = _extension(certificate, x509.BasicConstraints)
    return bool(constraints and constraints.ca)


def _names(certificate: x509.Certificate) -> set[str]:
    names = _extension(certificate, x509.SubjectAlternativeName) or ()
    return {str(name.value).lower() for name in names}


def _extension(certificate: x509.Certificate, kind: type[Extension]) -> Extension | None:
    return next((e.value for e in certificate.extensions if isinstance(e.value, kind)), None)
