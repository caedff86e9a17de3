"""Puts a task's volumes, files and host mounts into a fresh root filesystem."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ..driver import ENDPOINTS_NAME, NetworkFolder, TaskFile, TaskPlan
from ..errors import SetupError
from .paths import ROOT, Account, View, find_account
from .reloadable import ReloadableFiles

_ENDPOINTS_FOLDER = "/run/opentwine"
_NETWORK_FOLDER = "/run/opentwine-network"
_RELOADABLE_FOLDER = "/run/opentwine-files"
_NAME_FILES = ("/etc/hosts", "/etc/resolv.conf")
# Without this file, older versions of Go and glibc ask DNS before they read /etc/hosts.
_NSSWITCH = TaskFile("/etc/nsswitch.conf", b"hosts: files dns\n")


def hostname_of(plan: TaskPlan) -> str:
    return plan.hostname or os.uname().nodename


def claim_volumes(plan: TaskPlan, view: View, user: Account) -> None:
    """Gives each empty volume to its `owner`, or else to the user of the main process."""
    for volume in plan.volumes:
        owner = find_account(view, volume.owner) if volume.owner else user
        if not any(volume.source.iterdir()):
            os.chown(volume.source, owner.uid, owner.gid)


class Contents:
    """Resolves each path as runc will, taking the earlier mounts into account."""

    def __init__(self, view: View, account: Account, workdir: str, tmpfs: Path) -> None:
        self._view = view
        self._account = account
        self._workdir = ROOT / workdir
        self._tmpfs = tmpfs
        self._reloadable = ReloadableFiles(tmpfs)
        self.mounts: list[dict[str, Any]] = []
        self.masked: list[str] = []
        self.env: dict[str, str] = {}

    def place(self, plan: TaskPlan, gpu_files: dict[str, Path], protected: Sequence[Path]) -> None:
        self._make_folder(self._view.resolve(self._workdir), self._account)
        root = Account(0, 0, [], "/")
        for path in filter(os.path.exists, _NAME_FILES):
            content = Path(path).read_bytes()
            if plan.hostname and path == "/etc/hosts":
                content += f"\n127.0.1.1 {plan.hostname}\n".encode()
            self._place_file(TaskFile(path, content), root)
        self._place_file(TaskFile("/etc/hostname", f"{hostname_of(plan)}\n".encode()), root)
        if plan.network and not self._view.on_host(self._target(_NSSWITCH.path)).exists():
            self._place_file(_NSSWITCH, root)

        # Look up owners before mounting, so that a volume at /etc cannot redefine them.
        if not plan.part_of:
            claim_volumes(plan, self._view, self._account)
        for volume in sorted(plan.volumes, key=lambda each: len(self._absolute(each.path).parts)):
            self._bind(volume.source, self._target(volume.path), "rw")
        for path, source in sorted(plan.spec.host_mounts.items()):
            self._mount_host(Path(os.path.realpath(source)), self._target(path), protected)
        for path, file in gpu_files.items():
            self._bind(file, self._target(path), "ro")
        if any(task_file.reloadable for task_file in plan.files):
            self._reloadable.create()
            self._bind(self._reloadable.folder, self._target(_RELOADABLE_FOLDER), "ro")
        for task_file in plan.files:
            self._place_file(task_file, self._account)
        if plan.endpoints_folder:
            self._bind(plan.endpoints_folder, self._target(_ENDPOINTS_FOLDER), "ro")
            self.env["TW_ENDPOINTS_FILE"] = f"{_ENDPOINTS_FOLDER}/{ENDPOINTS_NAME}"
        if plan.network:
            self._link_name_files(plan.network, {self._target(file.path) for file in plan.files})

    def _link_name_files(self, network: NetworkFolder, job_files: set[PurePosixPath]) -> None:
        """Links, unlike mounted files, follow the agent's updates. The job's own files win."""
        folder = self._target(_NETWORK_FOLDER)
        self._bind(network.etc, folder, "ro")
        for name in _NAME_FILES:
            target = self._target(name)
            if target not in job_files and not self._view.is_mounted(target):
                link = self._view.on_host(target)
                link.unlink(missing_ok=True)
                link.symlink_to(folder / PurePosixPath(name).name)

    def _absolute(self, path: str) -> PurePosixPath:
        if ".." in PurePosixPath(path).parts:
            raise SetupError(f"the path {path} must not contain '..'")
        return self._workdir / path

    def _target(self, path: str) -> PurePosixPath:
        target = self._view.resolve(self._absolute(path))
        if target == ROOT:
            raise SetupError(f"{path} would replace the container's whole root")
        return target

    def _bind(self, source: Path, target: PurePosixPath, *options: str) -> None:
        self._view.mounts.append((target, source))
        self.mounts.append(
            {
                "destination": str(target),
                "type": "bind",
                "source": str(source),
                "options": ["rbind", "rprivate", "nosuid", "nodev", *options],
            }
        )

    def _mount_host(self, source: Path, target: PurePosixPath, protected: Sequence[Path]) -> None:
        if not source.exists():
            raise SetupError(f"the host mount {source} does not exist on this host")
        for secret in (path.resolve() for path in protected):
            if source.is_relative_to(secret):
                raise SetupError(f"the host mount {source} belongs to the agent")
            if secret.is_relative_to(source):
                self.masked.append(str(target / secret.relative_to(source)))
        # `rro` covers the filesystems mounted below the source as well.
        self._bind(source, target, "ro", "rro")

    def _place_file(self, file: TaskFile, owner: Account) -> None:
        """Writes a file. Secrets, and files inside a volume, are mounted from the tmpfs instead."""
        target = self._target(file.path)
        if self._view.on_host(target).is_dir():
            raise SetupError(f"the file {file.path} would replace a folder")
        if file.reloadable and not self._view.is_mounted(target):
            path, link = self._reloadable.linked(file), self._view.on_host(target)
            self._make_folder(target.parent, owner)
            link.unlink(missing_ok=True)
            link.symlink_to(self._target(_RELOADABLE_FOLDER) / path.name)
        elif file.secret or self._view.is_mounted(target):
            fixed = self._tmpfs / f"file-{len(self.mounts)}"
            path = self._reloadable.mounted(file) if file.reloadable else fixed
            self._bind(path, target, "ro")
        else:
            self._make_folder(target.parent, owner)
            path = self._view.on_host(target)
        # Remove what the image has at this path, because it may be a device node or a pipe.
        path.unlink(missing_ok=True)
        with path.open("xb") as stream:
            os.fchown(stream.fileno(), owner.uid, owner.gid)
            os.fchmod(stream.fileno(), file.mode & 0o777)
            stream.write(file.content)

    def _make_folder(self, resolved: PurePosixPath, owner: Account) -> None:
        for step in (*reversed(resolved.parents), resolved):
            path = self._view.on_host(step)
            if not path.exists():
                path.mkdir()
                path.chmod(0o755)
                os.chown(path, owner.uid, owner.gid)
            elif not path.is_dir():
                raise SetupError(f"{step} is a file in the image, not a folder")
