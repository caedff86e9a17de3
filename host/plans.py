"""Turns a launch into a plan for a driver: placeholders, templates, secrets and folders."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..schemas.messages.agent_api import Launch
from ..schemas.references import PLACEHOLDER
from ..schemas.reloading import reloadable_files
from .driver import TaskFile, TaskPlan, VolumeMount
from .errors import SetupError
from .files import make_folder
from .folder import TRAVERSE_ONLY, AgentFolder
from .templates import Templates

_LONGEST_HOSTNAME = 63


def discovered_jobs(launch: Launch) -> list[str]:
    return sorted({*launch.spec.discover, *launch.jobs})


def volumes_of(launch: Launch, folder: AgentFolder) -> list[VolumeMount]:
    parent = folder.of_volumes(launch.job, launch.index, launch.volume_id)
    return [
        VolumeMount(name, parent / name, volume.path, volume.owner, volume.size)
        for name, volume in launch.spec.volumes.items()
    ]


def _scratch(launch: Launch, folder: AgentFolder) -> list[VolumeMount]:
    """Like /tmp, these are open to every user, since a task's containers may have several."""
    parent = folder.of_attempt(launch.job, launch.index, launch.generation).root / "scratch"
    return [
        VolumeMount(name, parent / name, path, mode=0o1777)
        for name, path in launch.spec.scratch.items()
    ]


def context_of(launch: Launch, folder: AgentFolder, part: str | None = None) -> dict[str, Any]:
    in_container = (launch.spec.of_part(part) if part else launch.spec).image

    def paths(mounts: list[VolumeMount]) -> dict[str, str]:
        return {each.name: each.path if in_container else str(each.source) for each in mounts}

    jobs = {name: job.model_dump() for name, job in launch.jobs.items()}
    for name, peers in launch.healthy.items():
        jobs.setdefault(name, {})["healthy"] = [peer.model_dump() for peer in peers]
    return {
        "task": launch.model_dump(include={"index", "replacement", "joining"}),
        "host": {"name": launch.host, "address": launch.address},
        "volumes": paths(volumes_of(launch, folder)),
        "scratch": paths(_scratch(launch, folder)),
        "ports": launch.spec.inner_ports(launch.ports),
        "tasks": [peer.model_dump() for peer in launch.tasks],
        "jobs": jobs,
    }


def substitute(text: str, context: dict[str, Any]) -> str:
    def value_of(match: re.Match[str]) -> str:
        if match[1].startswith("scratch.") and not context["scratch"]:
            return match[0]  # Release 0.1.0 left this text as it was.
        value: Any = context
        for key in match[1].split("."):
            if key not in value:
                raise SetupError(f"{match[0]} has no value: there is no {key!r}")
            value = value[key]
        return str(value)

    return PLACEHOLDER.sub(value_of, text)


def _secret(launch: Launch, name: str) -> str:
    if name not in launch.secrets:
        raise SetupError(f"the secret {name!r} is not set")
    return launch.secrets[name]


def _hostname(launch: Launch, context: dict[str, Any]) -> str | None:
    spec = launch.spec
    default = f"{launch.job}-{launch.index}" if spec.network == "private" else None
    name = substitute(spec.hostname, context) if spec.hostname else default
    return name and name[:_LONGEST_HOSTNAME]


def plan_of(launch: Launch, folder: AgentFolder, part: str | None = None) -> TaskPlan:
    """Builds the plan of the main process or of a part, without its files. Does no I/O."""
    spec = launch.spec.of_part(part) if part else launch.spec
    context = context_of(launch, folder, part)
    folders = folder.of_attempt(launch.job, launch.index, launch.generation)
    digests = dict.fromkeys(launch.spec.images[:1], launch.image_digest) | launch.other_digests
    env = {key: substitute(value, context) for key, value in spec.env.items()}
    env = {use.env: _secret(launch, name) for name, use in spec.secrets.items() if use.env} | env
    return TaskPlan(
        folders=folders.of_part(part) if part else folders,
        spec=spec,
        image_digest=digests.get(spec.image or ""),
        command=[substitute(word, context) for word in spec.command],
        args=[substitute(word, context) for word in spec.args],
        env=env,
        files=[],
        volumes=volumes_of(launch, folder) + _scratch(launch, folder),
        gpus=launch.gpus,
        endpoints_folder=folder.endpoints / folders.root.name if discovered_jobs(launch) else None,
        hostname=_hostname(launch, context),
        network=folders.network if spec.network == "private" else None,
        part_of=folders if part else None,
    )


async def files_of(launch: Launch, folder: AgentFolder, templates: Templates) -> list[TaskFile]:
    files = []
    for path, file in launch.spec.files.items():
        text = file.text
        if file.template:
            text = await templates.render(path, text, context_of(launch, folder))
        files.append(TaskFile(path, text.encode(), int(file.mode, 8)))
    for name, use in launch.spec.secrets.items():
        if use.file:
            files.append(TaskFile(use.file, _secret(launch, name).encode(), 0o400, secret=True))
    reloadable = reloadable_files(launch.spec)
    return [replace(file, reloadable=file.path in reloadable) for file in files]


def make_folders(plan: TaskPlan) -> None:
    if plan.part_of:  # The main process's folders hold everything else.
        for path in (plan.folders.root, plan.folders.logs):
            path.mkdir(0o700, parents=True, exist_ok=True)
        return
    # Only a plain process reaches its folders by their path on the host.
    folder_mode = 0o700 if plan.spec.image else TRAVERSE_ONLY
    wanted: list[tuple[Path, int]] = [(plan.folders.root, folder_mode), (plan.folders.logs, 0o700)]
    for volume in plan.volumes:
        wanted += [(volume.source.parent, folder_mode), (volume.source, volume.mode)]
    if plan.endpoints_folder:
        wanted.append((plan.endpoints_folder, 0o755))
    for path, mode in wanted:
        make_folder(path, mode)
    if plan.volumes:
        plan.volumes[0].source.parent.chmod(folder_mode)
