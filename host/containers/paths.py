"""Resolves paths and users as a container sees them, without following links out onto the host."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ..errors import SetupError

ROOT = PurePosixPath("/")
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_MAX_LINKS = 40
_MAX_TABLE_BYTES = 4 * 2**20


@dataclass
class View:
    """A root filesystem and what is mounted on it so far. No task may be running in it."""

    rootfs: Path
    mounts: list[tuple[PurePosixPath, Path]] = field(default_factory=list)

    def on_host(self, resolved: PurePosixPath) -> Path:
        for target, source in reversed(self.mounts):
            if resolved.is_relative_to(target):
                return source / resolved.relative_to(target)
        return self.rootfs / resolved.relative_to(ROOT)

    def is_mounted(self, resolved: PurePosixPath) -> bool:
        return any(resolved.is_relative_to(target) for target, _ in self.mounts)

    def resolve(self, path: str | PurePosixPath) -> PurePosixPath:
        """Resolves links and `..`. Refuses /proc, /sys and /dev, where a mount allows an escape."""
        done, links = ROOT, 0
        rest = str(path).split("/")[::-1]
        while rest:
            part = rest.pop()
            step = done.parent if part == ".." else done / part
            if str(step) in _KERNEL_FOLDERS:
                raise SetupError(f"{path} leads into {step}, which belongs to the kernel")
            if not os.path.islink(self.on_host(step)):
                done = step
                continue
            links += 1
            if links > _MAX_LINKS:
                raise SetupError(f"{path} leads through too many symbolic links")
            target = os.readlink(self.on_host(step))
            done = ROOT if target.startswith("/") else done
            rest.extend(target.split("/")[::-1])
        return done

    def check_kernel_folders(self) -> None:
        for name in _KERNEL_FOLDERS:
            path = self.on_host(PurePosixPath(name))
            if path.is_symlink() or (path.exists() and not path.is_dir()):
                raise SetupError(f"the image's {name} is not a folder")

    def table(self, path: str) -> list[list[str]]:
        """The rows of /etc/passwd or /etc/group."""
        file = self.on_host(self.resolve(path))
        if not file.exists():
            return []
        if not file.is_file() or file.stat().st_size > _MAX_TABLE_BYTES:
            raise SetupError(f"the image's {path} is not an ordinary file")
        rows = (line.split(":") for line in file.read_text(errors="replace").splitlines())
        return [row for row in rows if len(row) >= 4 and _is_id(row[2])]


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    groups: list[int]
    home: str


def find_account(view: View, text: str) -> Account:
    """`text` is `USER` or `USER:GROUP`, each a number or a name in the image."""
    user, _, group = text.partition(":")
    user = user or "0"
    users = [row for row in view.table("/etc/passwd") if len(row) >= 6 and _is_id(row[3])]
    groups = view.table("/etc/group")

    row = next((row for row in users if row[2 if _is_id(user) else 0] == user), None)
    if row is None and not _is_id(user) and user != "root":
        raise SetupError(f"the image has no user {user!r}")
    name, _, uid, gid, _, home = (
        row[:6] if row else ["", "", user.replace("root", "0"), "0", "", ""]
    )
    if not group:
        others = [int(row[2]) for row in groups if name and name in row[3].split(",")]
        return Account(int(uid), int(gid), others, home or "/")
    number = group if _is_id(group) else next((row[2] for row in groups if row[0] == group), None)
    if number is None:
        raise SetupError(f"the image has no group {group!r}")
    return Account(int(uid), int(number), [], home or "/")


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**31
