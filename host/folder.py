"""The agent's folder: its layout, its lock, and its private files."""

import fcntl
import logging
import os
import re
import uuid
from pathlib import Path

from ..schemas.errors import Refusal
from . import disk_key
from .driver import TaskFolders
from .files import make_folder, write_atomically

log = logging.getLogger(__name__)

# A folder with encrypted files has a format of its own, so that release 0.1.0 refuses it.
FORMAT, ENCRYPTED_FORMAT = 1, 2
# It may be encrypted: read it with `AgentFolder.saved_token`.
TOKEN_FILE = "token"
# A task's user can reach its own folder inside such a folder, but cannot list the others.
TRAVERSE_ONLY = 0o711


def _numbered_folders(parent: Path) -> list[tuple[str, int, int]]:
    names = (re.fullmatch(r"([^.]+)\.([0-9]+)\.([0-9]+)", path.name) for path in parent.glob("*"))
    return sorted((name[1], int(name[2]), int(name[3])) for name in names if name)


class AgentFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # Agents that share a machine need distinct names for cgroups, containers and interfaces.
        self.tag = uuid.uuid5(uuid.NAMESPACE_URL, str(self.root)).hex[:8]
        self.slots = self.root / "slots"
        self.attempts = self.root / "attempts"
        self.logs = self.root / "logs"
        self.volumes = self.root / "volumes"
        self.endpoints = self.root / "endpoints"
        self.actions = self.root / "action-runs"
        self.images = self.root / "images"
        self.network = self.root / "network"
        self.restic_cache = self.root / "restic-cache"
        self.profile = self.root / "profile"
        self._key_file = self.root / "disk-key"
        self._lock: int | None = None
        self._key: bytes | None = None

    def open(self) -> None:
        """Creates the folder if it is missing, and takes its lock."""
        self.root.parent.mkdir(parents=True, exist_ok=True)
        make_folder(self.root, TRAVERSE_ONLY)
        self._lock = os.open(self.root / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise Refusal(f"another agent is using {self.root}") from None
        found = self._read_or_create("format", str(FORMAT))
        if found not in (str(FORMAT), str(ENCRYPTED_FORMAT)):
            self.close()
            raise Refusal(
                f"{self.root} has format {found[:20]}, and this release reads formats up to "
                f"{ENCRYPTED_FORMAT}: run the release that wrote it, or a later one"
            )
        for path in (self.attempts, self.volumes, self.endpoints):
            make_folder(path, TRAVERSE_ONLY)
        for path in (self.slots, self.logs, self.actions):
            make_folder(path, 0o700)

    def _load_key(self) -> bytes:
        """Returns the protection with which the key was saved."""
        if not self._key_file.exists():
            return b"none"
        saved_as, _, credential = self._key_file.read_bytes().partition(b"\n")
        try:
            self._key = disk_key.unwrap(credential)
        except Refusal as error:
            raise Refusal(
                f"{self._key_file} cannot be decrypted ({error}). If this host's TPM or systemd "
                "secret is gone for good, delete that file and join the host again"
            ) from None
        return saved_as

    def saved_token(self) -> str:
        """The token that the host joined with, or "". The folder need not be open."""
        if not (self.root / TOKEN_FILE).exists():
            return ""
        if self._key is None:
            self._load_key()
        return self.read_private(self.root / TOKEN_FILE).decode().strip()

    def protect(self, protection: disk_key.Protection) -> None:
        """Loads or makes the key, and brings the private files in line with `protection`.

        The key is saved before any file needs it and deleted after none does, so a crash is safe.
        """
        saved_as = self._load_key()
        if protection not in ("none", saved_as.decode(errors="replace")):
            key = self._key or os.urandom(32)
            try:
                credential = disk_key.wrap(key, protection)
            except Refusal as error:
                if protection != "auto":
                    raise Refusal(f"TW_AGENT_DISK_KEY is {protection}, but {error}") from None
                log.warning("cannot make a key for the secrets in %s: %s", self.root, error)
            else:
                write_atomically(self.root / "format", f"{ENCRYPTED_FORMAT}\n".encode())
                write_atomically(self._key_file, f"{protection}\n".encode() + credential)
                self._key = key
        self._convert_private_files(encrypted=protection != "none")
        if protection == "none" and self._key:
            self._key = None
            write_atomically(self.root / "format", f"{FORMAT}\n".encode())
            self._key_file.unlink()

    def _convert_private_files(self, *, encrypted: bool) -> None:
        if self._key is None:
            return
        # These are left by a crash in the middle of a write.
        for unfinished in (*self.slots.glob(".*.new"), *self.root.glob(f".{TOKEN_FILE}*.new")):
            unfinished.unlink()
        for path in (*self.slots.glob("*.json"), *self.root.glob(f"{TOKEN_FILE}*")):
            is_right = disk_key.is_encrypted(path.read_bytes()) == encrypted
            if not is_right and (data := self.read_private(path)):
                write_atomically(path, disk_key.encrypt(self._key, data) if encrypted else data)

    def write_private(self, path: Path, data: bytes) -> None:
        """For a file with a secret in it. It is encrypted if the folder has a key."""
        write_atomically(path, disk_key.encrypt(self._key, data) if self._key else data)

    def read_private(self, path: Path) -> bytes:
        """Empty if the file cannot be decrypted."""
        data = path.read_bytes()
        if not disk_key.is_encrypted(data):
            return data
        return (self._key and disk_key.decrypt(self._key, data)) or b""

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _read_or_create(self, name: str, first_value: str) -> str:
        path = self.root / name
        if not path.exists():
            write_atomically(path, f"{first_value}\n".encode())
        return path.read_text(errors="replace").strip()

    @property
    def agent_id(self) -> str:
        return self._read_or_create("agent_id", uuid.uuid4().hex)

    @property
    def simulated_boot_id(self) -> str:
        return self._read_or_create("boot_id", str(uuid.uuid4()))

    def attempts_present(self) -> list[tuple[str, int, int]]:
        """The job, index and generation of each attempt that has a folder."""
        return _numbered_folders(self.attempts)

    def volumes_present(self) -> list[tuple[str, int, int]]:
        """The job, index and id of each set of volumes."""
        return _numbered_folders(self.volumes)

    def of_attempt(self, job: str, index: int, generation: int) -> TaskFolders:
        name = f"{job}.{index}.{generation}"
        return TaskFolders(f"{name}.{self.tag}", self.attempts / name, self.logs / name)

    def of_volumes(self, job: str, index: int, volume_id: int) -> Path:
        return self.volumes / f"{job}.{index}.{volume_id}"
