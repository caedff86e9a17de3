"""The files of a container that can change while it runs.

They are kept in a folder on its tmpfs, which the container can only read. So the agent never writes
into a running container's root, where the task could redirect it with a symbolic link.
"""

import os
from hashlib import sha256
from pathlib import Path

from ..driver import TaskFile
from ..files import make_folder


class ReloadableFiles:
    def __init__(self, tmpfs: Path) -> None:
        self.folder = tmpfs / "reloadable"

    def create(self) -> None:
        make_folder(self.folder, 0o755)

    def linked(self, file: TaskFile) -> Path:
        """For a file that the container reaches by a symbolic link."""
        return self.folder / sha256(file.path.encode()).hexdigest()[:16]

    def mounted(self, file: TaskFile) -> Path:
        """For a file inside a volume, where a link would destroy the volume's own file."""
        return self.linked(file).with_suffix(".mounted")

    def replace(self, file: TaskFile) -> None:
        if self.mounted(file).exists():
            # A mount would not follow a rename.
            self.mounted(file).write_bytes(file.content)
            return
        old, new = self.linked(file).stat(), self.folder / "new"
        new.unlink(missing_ok=True)
        new.touch(0o600)
        new.write_bytes(file.content)
        os.chown(new, old.st_uid, old.st_gid)
        new.chmod(file.mode & 0o777)
        new.replace(self.linked(file))
