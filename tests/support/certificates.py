"""Certificates for tests of TLS."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def self_signed(folder, name):
    return issue(folder, name, names=[name])


def authority(folder, name="authority"):
    return issue(folder, name, is_authority=True)


def issue(folder, name, *, names=(), signer=None, is_authority=False, key=None):
    """Writes NAME.crt and NAME.key, and returns their paths. `signer` is such a pair."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    issuer = subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signing_key = key
    if signer:
        issuer = x509.load_pem_x509_certificate(signer[0].read_bytes()).subject
        signing_key = serialization.load_pem_private_key(signer[1].read_bytes(), None)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    extensions = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
    ]
    if names:
        extensions.append(x509.SubjectAlternativeName(map(_general_name, names)))
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    if is_authority:
        builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
        signs_certificates = x509.KeyUsage(True, *[False] * 4, True, *[False] * 3)
        builder = builder.add_extension(signs_certificates, critical=True)
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(
        builder.sign(signing_key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / f"{name}.crt", folder / f"{name}.key"


def _general_name(name):
    return x509.IPAddress(ipaddress.ip_address(name)) if name[0].isdigit() else x509.DNSName(name)


class Authority:
    """A private CA. `pem` is its own certificate."""

    def __init__(self, name="Test CA"):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        self.pem = self._sign(self._name, self._key, x509.BasicConstraints(True, None))

    def issue(self, *names):
        """A certificate for servers and clients, and its key. A name may be an address."""
        key = ec.generate_private_key(ec.SECP256R1())
        # With logins on, etcd's gateway refuses a client certificate that has a common name.
        subject = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "tests")])
        alternatives = x509.SubjectAlternativeName(_general_name(name) for name in names)
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        private = key.private_bytes(*formats, serialization.NoEncryption())
        return self._sign(subject, key, alternatives), private.decode()

    def files(self, folder, *names):
        """Writes ca.pem, and server.pem with both a certificate and its key."""
        (folder / "ca.pem").write_text(self.pem)
        (folder / "server.pem").write_text("".join(self.issue(*names)))
        return folder / "ca.pem", folder / "server.pem"

    def secrets(self):
        """The values for a controller's `tls: {ca: ca, cert: cert, key: key}`."""
        cert, key = self.issue("controller")
        return {"ca": self.pem, "cert": cert, "key": key}

    def _sign(self, subject, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), serial, now - day, now + day
        )
        signed = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM).decode()
