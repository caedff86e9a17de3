"""Programs that the dev stack needs: from PATH if usable, else fetched once from conda-forge."""

import fcntl
import os
import pwd
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...schemas.errors import Unavailable


@dataclass(frozen=True)
class Tool:
    package: str
    version: str
    # The first is the one that `find_tool` returns. The others must be in the same folder.
    programs: tuple[str, ...]
    # The oldest release that is taken from PATH.
    oldest: tuple[int, int] = (0, 0)
    # The text before that version in the output of `version_option`.
    version_label: bytes = b""
    refuses_root: bool = False
    version_option: str = "--version"


TEMPORAL = Tool("temporalio-cli", "1.7.0", ("temporal",), oldest=(1, 28), version_label=b"Server ")
POSTGRES = Tool("postgresql", "17.10", ("postgres", "initdb"), oldest=(15, 0), refuses_root=True)
ETCD = Tool("etcd", "3.4.16", ("etcd", "etcdctl"), oldest=(3, 4))
RSYNC = Tool("rsync", "3.4.4", ("rsync",), oldest=(3, 2))
RESTIC = Tool("restic", "0.18.1", ("restic",), oldest=(0, 14), version_option="version")


def cache_folder() -> Path:
    if chosen := os.environ.get("TW_TOOLS_DIR"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:
        # PostgreSQL runs as another user, who cannot load its libraries from under /root.
        return Path("/var/cache/opentwine/tools")
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "opentwine/tools"


def search_path() -> str:
    """PATH for dev hosts: this Python's programs, the fetched tools, then the caller's."""
    own = [str(Path(sys.executable).parent), str(cache_folder() / "bin")]
    return os.pathsep.join([*own, os.environ.get("PATH", os.defpath)])


def unprivileged() -> dict[str, Any]:
    """Arguments for `Popen` that drop root. Empty for any other user."""
    if os.geteuid() != 0:
        return {}
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        return {"user": 65534, "group": 65534, "extra_groups": []}
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def find_tool(tool: Tool) -> Path:
    """The path of the tool's first program. Progress of a fetch goes to standard error."""
    if found := shutil.which(tool.programs[0]):
        for candidate in (Path(found).absolute(), Path(found).resolve()):
            if _is_usable(tool, candidate):
                return candidate
    try:
        program = fetch_once(tool, cache_folder())
    except OSError as error:
        raise Unavailable(
            f"cannot keep {tool.package} in {cache_folder()}: {error.strerror}. "
            "Set TW_TOOLS_DIR to a folder that you can write to"
        ) from error
    if not _is_usable(tool, program):
        who = "the user nobody" if tool.refuses_root and unprivileged() else "you"
        raise Unavailable(
            f"{program} does not run. Set TW_TOOLS_DIR to a folder from which {who} may run "
            f"programs, or put {tool.programs[0]} on PATH"
        )
    return program


def find_optional_tool(tool: Tool) -> None:
    """For a program that only some jobs need. Without it, their status says what is missing."""
    try:
        find_tool(tool)
    except Unavailable as error:
        print(f"Going on without {tool.package}: {error}", file=sys.stderr)


def _is_usable(tool: Tool, program: Path) -> bool:
    if not all(os.access(program.with_name(name), os.X_OK) for name in tool.programs):
        return False
    try:
        answer = subprocess.run(
            [program, tool.version_option],
            capture_output=True,
            check=True,
            timeout=60,
            cwd="/",
            **(unprivileged() if tool.refuses_root else {}),
        )
    except (OSError, subprocess.SubprocessError):
        return False
    version = re.search(tool.version_label + rb"(\d+)\.(\d+)", answer.stdout + answer.stderr)
    return ((int(version[1]), int(version[2])) if version else (0, 0)) >= tool.oldest


def fetch_once(tool: Tool, cache: Path) -> Path:
    prefix = cache / f"{tool.package}-{tool.version}"
    # Packages contain their own path, so they cannot be unpacked elsewhere and then renamed.
    complete = prefix / ".complete"
    if not complete.exists():
        _make_public_folder(cache / "bin")
        with (cache / f"{prefix.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                _fetch(tool, prefix, lock.fileno())
                for name in tool.programs:
                    (cache / "bin" / name).unlink(missing_ok=True)
                    (cache / "bin" / name).symlink_to(prefix / "bin" / name)
                complete.touch()
    return prefix / "bin" / tool.programs[0]


def _make_public_folder(folder: Path) -> None:
    for each in reversed([folder, *folder.parents]):
        if not each.exists():
            each.mkdir(exist_ok=True)
            each.chmod(0o755)


def _fetch(tool: Tool, prefix: Path, lock: int) -> None:
    print(f"Fetching {tool.package} {tool.version} from conda-forge into {prefix}", file=sys.stderr)
    spec = f"{tool.package} =={tool.version}"
    # The child inherits the lock. If we are killed, no other download starts while it still writes.
    fetch = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.fetch", spec, prefix],
        stdout=subprocess.PIPE,
        text=True,
        umask=0o022,
        pass_fds=[lock],
    )
    if fetch.returncode != 0:
        raise Unavailable(
            f"could not fetch {tool.package} {tool.version} from conda-forge: "
            f"{fetch.stdout.strip() or 'interrupted'}. "
            f"Check the network, or put {tool.programs[0]} on PATH"
        )
