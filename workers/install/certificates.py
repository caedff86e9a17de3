"""A private certificate authority, and the certificates that it signs."""

import base64
import ipaddress
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self, cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ...host.files import write_atomically
from ...schemas.errors import BadInput

_PEM = serialization.Encoding.PEM
AUTHORITY_LIFETIME = timedelta(days=20 * 365)
# Apple's systems refuse a server's certificate that lasts longer.
SERVER_LIFETIME = timedelta(days=820)
RENEW_WITHIN = timedelta(days=90)
_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


@dataclass(frozen=True)
class Pair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, stem: Path) -> Self:
        key = serialization.load_pem_private_key(stem.with_suffix(".key").read_bytes(), None)
        return cls(load(stem.with_suffix(".crt")), cast(ec.EllipticCurvePrivateKey, key))

    def save(self, stem: Path, group: str | None = None) -> None:
        """The certificate is written last, so that its presence shows that the key is there."""
        plain = serialization.NoEncryption()
        key = self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain)
        write_atomically(stem.with_suffix(".key"), key, 0o640 if group else 0o600)
        if group:
            shutil.chown(stem.with_suffix(".key"), group=group)
        save(self.certificate, stem.with_suffix(".crt"))


def load(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise BadInput(f"{path} is not a PEM certificate") from None


def save(certificate: x509.Certificate, path: Path) -> None:
    write_atomically(path, certificate.public_bytes(_PEM), 0o644)


def new_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=False,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        _builder("OpenTwine authority", key, AUTHORITY_LIFETIME)
        .issuer_name(_name("OpenTwine authority"))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    return Pair(builder.sign(key, hashes.SHA256()), key)


def issue(
    authority: Pair,
    names: Sequence[str],
    lifetime: timedelta = SERVER_LIFETIME,
    *,
    client: bool = False,
    key: ec.EllipticCurvePrivateKey | None = None,
) -> Pair:
    key = key or ec.generate_private_key(ec.SECP256R1())
    use = ExtendedKeyUsageOID.CLIENT_AUTH if client else ExtendedKeyUsageOID.SERVER_AUTH
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    builder = (
        _builder("OpenTwine", key, lifetime)
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
        .add_extension(signer, critical=False)
    )
    return Pair(builder.sign(authority.key, hashes.SHA256()), key)


def checked_name(text: str) -> str:
    """Returns a host name or an address, spelled as in a certificate."""
    return str(_general_name(text).value)


def names_in(certificate: x509.Certificate) -> list[str]:
    return [
        str(name.value)
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]


def time_left(certificate: x509.Certificate) -> timedelta:
    return certificate.not_valid_after_utc - datetime.now(UTC)


def as_word(certificate: x509.Certificate) -> str:
    """The certificate in a form that fits on a command line."""
    return base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()


def pem_of_word(word: str) -> str:
    try:
        certificate = x509.load_der_x509_certificate(base64.b64decode(word))
    except ValueError:
        raise BadInput("--ca is not a certificate: copy the whole line again") from None
    return certificate.public_bytes(_PEM).decode()


def _builder(
    name: str, key: ec.EllipticCurvePrivateKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    # It starts a day early, for machines whose clocks are behind.
    start, public = datetime.now(UTC) - timedelta(days=1), key.public_key()
    return x509.CertificateBuilder(
        subject_name=_name(name),
        public_key=public,
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=start + lifetime,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(text: str) -> x509.GeneralName:
    try:
        address = ipaddress.ip_address(text.strip("[]"))
        if not address.is_unspecified:
            return x509.IPAddress(address)
    except ValueError:
        name = text.lower()
        if re.fullmatch(rf"({_LABEL}\.)*(?![0-9]+$){_LABEL}", name) and len(name) <= 253:
            return x509.DNSName(name)
    raise BadInput(f"{text!r} is not a host name or an address, such as tw.example.com or 10.0.0.5")
