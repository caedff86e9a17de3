"""The key that encrypts the host's token and its tasks' secrets in the agent's folder.

The key is stored as a systemd credential. systemd encrypts that with a secret of the host, and with
the TPM if there is one.
"""

import os
import subprocess
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ..schemas.errors import Refusal

Protection = Literal["auto", "tpm", "host", "none"]

_SYSTEMD_KEYS = {"auto": "auto", "tpm": "host+tpm2", "host": "host"}
_HEADER = b"opentwine encrypted\n"
_NONCE_BYTES = 12
_TIMEOUT = 120


def _systemd_creds(data: bytes, *arguments: str) -> bytes:
    command = ["systemd-creds", "--name=opentwine-agent", *arguments, "-", "-"]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refusal(f"systemd-creds did not run: {error}") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Refusal(f"systemd-creds failed: {cause}")
    return done.stdout


def wrap(key: bytes, protection: Protection) -> bytes:
    # The default PCR changes with some firmware updates, which would lock the host out. No boot
    # changes PCR 16. With an empty list, systemd 252 cannot decrypt what it has encrypted.
    options = [f"--with-key={_SYSTEMD_KEYS[protection]}", "--tpm2-pcrs=16"]
    credential = _systemd_creds(key.hex().encode(), *options, "encrypt")
    # Find out now, and not after a reboot, if this host cannot open it again.
    unwrap(credential)
    return credential


def unwrap(credential: bytes) -> bytes:
    return bytes.fromhex(_systemd_creds(credential, "decrypt").decode())


def is_encrypted(data: bytes) -> bool:
    return data.startswith(_HEADER)


def encrypt(key: bytes, data: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return _HEADER + nonce + AESGCM(key).encrypt(nonce, data, None)


def decrypt(key: bytes, data: bytes) -> bytes | None:
    """None if it is damaged, or was encrypted with another key."""
    data = data.removeprefix(_HEADER)
    try:
        return AESGCM(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        return None
