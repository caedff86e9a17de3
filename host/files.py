"""Writing files so that they survive a power cut, and making and removing folders."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o600, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.new")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        flush_folder(path.parent)


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path, mode: int) -> None:
    """Creates a folder with exactly this mode, whatever the umask. Leaves an existing one alone."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(mode)
        path.chmod(mode)


def remove_tree(path: Path) -> None:
    """Removes a folder and its contents, without following symbolic links."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if path.exists():  # Unlike rmtree, these handle read-only and very deeply nested folders.
        subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True, check=False)
        removal = subprocess.run(["rm", "-rf", "--", path], capture_output=True, check=False)
        if removal.returncode:
            raise OSError(removal.stderr.decode(errors="replace").partition("\n")[0])


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
