"""A service's volumes, mounted files, configs and secrets."""

import os
import re
import shlex
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...schemas.units import KIB
from ..local_files import LocalFile, Unreadable, read_local
from .job import Job, slug
from .nodes import Node

# For all of a job's files. It leaves room for the rest of the job, and for JSON's escapes.
_MAX_FILES_BYTES = 256 * KIB
_HOST_ONLY = re.compile(r"/(proc|sys|dev|run|var/run|var/lib/docker|lib/modules)(/|$)|/$|\\\\")
_SHORT_MOUNT = re.compile(r"(?:((?:[A-Za-z]:(?=[\\/][^:]*:/))?[^:]*):)?([^:]+?)(?::([^:/]*))?")
_PLACEHOLDER_FILES = (".gitkeep", ".keep", ".gitignore")


class _Mount(NamedTuple):
    type: str
    source: str
    target: str
    read_only: bool
    node: Node


def add_files_and_volumes(job: Job) -> None:
    for use, source, target in _references(job.service["configs"], "/"):
        _add_config(job, use, job.project.declaration("configs", source, use), target)
    mounts = _mounts(job.service)
    for mount in mounts:
        if mount.type == "volume":
            _add_volume(job, mount)
        elif mount.type == "bind":
            _add_bind(job, mount)
        elif mount.type == "tmpfs":
            _add_scratch(job, mount.target, mount.node)
        else:
            job.notes.drop(mount.node, "put these files into the image, or use a volume")
    for node in job.service["tmpfs"].items():
        _add_scratch(job, node.text().partition(":")[0], node)


def _add_scratch(job: Job, path: str, node: Node) -> None:
    job.set(("scratch", slug(path, job.fields.get("scratch", ()))), path, node)
    node.read = True
    job.notes.add(
        node,
        "becomes a scratch folder: it starts empty, is on the host's disk, has no size limit or "
        "mount options, and keeps its files when the task crashes",
    )


def _mounts(service: Node) -> list[_Mount]:
    """Of two mounts at one path the later counts, as when files are merged."""
    mounts: dict[str, _Mount] = {}
    for mount in map(_mount, service["volumes"].items()):
        if replaced := mounts.get(mount.target):
            replaced.node.read = True
        mounts[mount.target] = mount
    return list(mounts.values())


def _mount(node: Node) -> _Mount:
    if isinstance(node.value, dict):
        kind, source, target = (node[key].text() for key in ("type", "source", "target"))
        read_only = node["read_only"].flag()
    elif match := _SHORT_MOUNT.fullmatch(node.text()):
        kind, source, target = "", match[1] or "", match[2]
        options = match[3] or ""
        if source.startswith("/") and not target.startswith("/") and not options:
            source, target, options = "", source, target
        read_only = "ro" in options.split(",")
    else:
        node.fail("write it as SOURCE:TARGET or SOURCE:TARGET:ro")
    if not target:
        node.fail("needs a target")
    is_path = bool(re.match(r"[./~\\]|[A-Za-z]:", source))
    kind = kind or ("bind" if is_path else "volume")
    return _Mount(kind, source, os.path.normpath(target), read_only, node)


def _add_volume(job: Job, mount: _Mount) -> None:
    if not mount.source and job.fields.get("read_only"):
        _add_scratch(job, mount.target, mount.node)  # The task could not write there otherwise.
        return
    if not mount.source:
        advice = "an empty volume would hide the image's files: to keep data there, add a volume"
        job.notes.drop(mount.node, advice)
        return
    declared = job.project.declaration("volumes", mount.source, mount.node)
    declared.entries()
    job.notes.add(declared, "starts empty, without its data from Docker or the image's files")
    _set_volume(job, mount.source, mount)
    if mount.read_only:
        job.notes.add(mount.node, "is writable here: a volume cannot be read-only")


def _set_volume(job: Job, name: str, mount: _Mount) -> None:
    name = slug(name, job.fields.get("volumes", ()))
    job.set(("volumes", name), {"path": mount.target}, mount.node)
    job.volume_mounts.append((mount.source, mount.node))


def note_unshared_volumes(jobs: list[Job]) -> None:
    for job in jobs:
        for source, node in job.volume_mounts:
            users = [each for each in jobs for m in _mounts(each.service) if m.source == source]
            apart = [each.service_name for each in users if each.runs_in is not job.runs_in]
            if apart or users.count(job) > 1 or job.runs_in.fields.get("count", 1) > 1:
                job.notes.add(
                    node,
                    f"is not shared with {', '.join(apart) or 'the other tasks or paths'}: each "
                    "task has volumes of its own, so exchange these files over the network, or "
                    "put them into the image",
                )


def _add_bind(job: Job, mount: _Mount) -> None:
    node = mount.node
    path = Path(os.path.normpath(node.path(mount.source)))
    folder = os.path.abspath(node.origin.folder)
    in_project = not re.match(r"[/~\\]|[A-Za-z]:", mount.source) or (
        folder != "/" and path.is_relative_to(folder)
    )
    if not in_project:
        # The path describes the Docker host, which need not be this machine. It is never read.
        if _HOST_ONLY.match(mount.source) or mount.read_only or _names_a_file(mount):
            advice = (
                "there is no Docker here: use `tw` or the API"
                if "docker" in mount.source.lower()
                else "use files or a volume; only an admin's system job may have host_mounts"
            )
            job.notes.drop(node, f"a task cannot see the host's {mount.source}: {advice}")
        else:
            _replace_by_volume(job, mount, f"{mount.source} is a folder of the Docker host")
    else:
        _copy_bind(job, mount, path)


def _copy_bind(job: Job, mount: _Mount, path: Path) -> None:
    try:
        files = [each for each in _read(job, path) if each.name not in _PLACEHOLDER_FILES]
        why = f"{path} is empty"
    except Unreadable as error:
        files, why = [], str(error) if os.path.exists(path) else f"{path} is missing"
    is_file = os.path.isfile(path) or (not os.path.exists(path) and _names_a_file(mount))
    if not is_file and _is_source_code(job.service, path, copied=bool(files)):
        cause = f"{path} is {'' if os.path.exists(path) else 'missing, and is '}part of the build"
        job.notes.drop(mount.node, f"{cause}: see that the image has {mount.target}")
        return
    if not files and (is_file or mount.read_only):
        job.notes.drop(mount.node, f"{why}: add {mount.target} to files, or to the image")
    elif not files:
        _replace_by_volume(job, mount, why)
    elif not mount.read_only:
        advice = "what the task writes there is lost when it restarts: use a volume for data"
        job.notes.add(mount.node, f"is copied into files, so {advice}")
    for file in files:
        _set_file(job, file.under(mount.target), file, mount.node)


def _replace_by_volume(job: Job, mount: _Mount, why: str) -> None:
    _set_volume(job, PurePosixPath(mount.target).name, mount)
    advice = "copy its data in, or use files or the image if it holds settings or code"
    job.notes.add(mount.node, f"becomes an empty volume, because {why}; {advice}")


def _names_a_file(mount: _Mount) -> bool:
    name = PurePosixPath(mount.target).name
    return bool(re.search(r".\.[A-Za-z]{2,}$|file$|rc$|^(\.env|localtime|timezone|hosts)$", name))


def _is_source_code(service: Node, path: Path, copied: bool) -> bool:
    """For development, a folder is often mounted over the copy that the build put in the image."""
    build = service["build"]
    if not build:
        return False
    context = build.path() if isinstance(build.value, str) else build["context"].path()
    real, real_context = Path(os.path.realpath(path)), Path(os.path.realpath(context))
    is_data = re.search("data|storage|upload|media|logs?$|db$", real.name, re.IGNORECASE)
    is_code = real.name == "src" or not (copied or is_data)
    return real_context.is_relative_to(real) or (real.is_relative_to(real_context) and is_code)


def _read(job: Job, path: Path) -> list[LocalFile]:
    taken = sum(len(each["text"].encode()) for each in job.fields.get("files", {}).values())
    return read_local(path, _MAX_FILES_BYTES - taken)


def _set_file(job: Job, target: str, file: LocalFile, origin: Node) -> None:
    mode = {"mode": "0755"} if file.executable else {}
    job.set(("files", target), mode | {"text": file.text}, origin)


def _references(uses: Node, folder: str) -> list[tuple[Node, str, str]]:
    """Each use of a config or a secret, with its name and its path in the container."""
    found: dict[str, tuple[Node, str, str]] = {}
    for use in uses.items():
        is_short = isinstance(use.value, str)
        source = (use if is_short else use["source"]).text()
        target = os.path.join(folder, source if is_short else use["target"].text(source))
        if target in found:
            found[target][0].read = True
        found[target] = (use, source, target)
    return list(found.values())


def _add_config(job: Job, use: Node, config: Node, target: str) -> None:
    variable = config["environment"].text()
    try:
        if config["file"]:
            files = _read(job, config["file"].path())
        elif config["content"] or variable in config.origin.variables:
            text = config["content"].text(config.origin.variables.get(variable, ""))
            files = [LocalFile("", text, executable=False)]
        else:
            raise Unreadable(
                f"{variable} is not set" if variable else "its text is not in this file"
            )
    except Unreadable as error:
        config["external"].read = True
        job.notes.drop(use, f"{error}: add {target} to files")
        return
    for file in files:
        _set_file(job, file.under(target), file, use)
        if isinstance(use.value, dict) and (mode := use["mode"]):
            job.set(("files", file.under(target), "mode"), _mode(mode), mode)


def _mode(node: Node) -> str:
    """YAML reads 0440 as octal and 288 as decimal. In quotes, a mode is always octal."""
    text = node.text().replace("0o", "0")
    return f"{node.integer():04o}" if node.bare and re.match("[1-9]", text) else text.zfill(4)


def add_secrets(job: Job) -> None:
    project = job.project
    for use, source, target in _references(job.service["secrets"], "/run/secrets"):
        secret = project.declaration("secrets", source, use)
        name = project.name_of("secrets", source)
        if name in job.fields.get("secrets", {}):
            job.notes.drop(use, "a secret goes to one file: set a second secret to the same value")
            continue
        job.set(("secrets", name), {"file": target}, use)
        command = f"tw secret set {name}"
        if project.entitlement:
            command += f" --entitlement {project.entitlement}"
        if secret["file"]:
            command += f" --from-file {shlex.quote(os.path.normpath(secret['file'].path()))}"
        elif variable := secret["environment"].text():
            command = f"printenv {shlex.quote(variable)} | {command}"
        secret["external"].read = secret["name"].read = True
        job.notes.add(
            secret, f"its value is not in the job file: before you apply, run `{command}`"
        )
