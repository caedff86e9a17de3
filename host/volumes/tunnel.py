"""The TLS connection between the two agents of a move.

The source makes a key that never leaves its memory, and the destination trusts only the certificate
that came with the source's offer. The destination then shows the move's token, which the server
gives to these two hosts alone. So agents need no certificates of their own.
"""

import asyncio
import contextlib
import os
import ssl
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ...schemas.messages.volumes import Instructions
from ..errors import SetupError, describe

TIMEOUT = 10.0
# A source that has sent nothing for this long is taken to be gone.
SILENCE = 300
BUFFER = 2**20
ACCEPTED = b"ok\n"

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def new_identity() -> tuple[ssl.SSLContext, str]:
    """A server's context, and its certificate. That has no real dates, since clocks may differ."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "opentwine-volumes")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 2, tzinfo=UTC))
        .not_valid_after(datetime(9999, 1, 1, tzinfo=UTC))
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with open(os.memfd_create("identity"), "wb", buffering=0) as file:
        file.write(private + certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context, certificate.decode()


async def connect(given: Instructions, request: str) -> Streams:
    address, offer = given.source_address, given.offer
    assert offer
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=offer.certificate)
    try:
        async with asyncio.timeout(TIMEOUT):
            reader, writer = await asyncio.open_connection(
                address, offer.port, ssl=context, limit=BUFFER
            )
            writer.write(f"{given.token} {request}\n".encode())
            answer = await reader.readline()
    except OSError as error:
        where = f"{address}, port {offer.port}"
        raise SetupError(f"cannot reach the source at {where}: {describe(error)}") from None
    if answer != ACCEPTED:
        writer.close()
        raise SetupError("the source does not offer this volume")
    return reader, writer


async def read(stream: asyncio.StreamReader) -> bytes:
    try:
        return await asyncio.wait_for(stream.read(BUFFER), SILENCE)
    except TimeoutError:
        raise SetupError("the source has stopped sending") from None


async def join(one: Streams, other: Streams) -> None:
    """Passes bytes both ways until either side ends, and then closes both."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(BUFFER):
                writer.write(data)
                await writer.drain()

    both = [asyncio.create_task(carry(a[0], b[1])) for a, b in ((one, other), (other, one))]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        one[1].close()
        other[1].close()
