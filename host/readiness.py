"""`tw agent --check`: reports whether this host can run tasks, without calling a server."""

import os
import shutil
from dataclasses import dataclass

from ..schemas.errors import BadInput
from ..schemas.features import PRIVATE_NETWORK
from ..schemas.inventory import HostFacts
from .actions import Actions
from .containers.check import missing_for_containers
from .facts import with_detected
from .features import missing_for_features, usable_features
from .files import nearest_existing
from .folder import AgentFolder
from .network.check import NO_CONNTRACK
from .settings import AgentSettings


@dataclass(frozen=True)
class Readiness:
    facts: HostFacts
    drivers: list[str]
    actions: list[str]
    # Anything that would stop the agent from working with these settings.
    problems: list[str]
    containers_lack: list[str]
    features: list[str]
    # For each of the other features, what the host lacks.
    features_lack: dict[str, list[str]]
    warnings: list[str]


def check_host(settings: AgentSettings) -> Readiness:
    folder = settings.folder
    problems = []
    missing = missing_for_containers(folder, settings.containers)
    drivers = [] if missing else ["container"]
    try:
        if settings.process_driver and (settings.dev or settings.process_owner()):
            drivers.append("process")
    except BadInput as error:
        problems.append(str(error))
    if not drivers:
        problems.append("no task can run: containers do not work, and the process driver is off")
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        problems.append(f"the agent cannot write to {existing}")
    if "process" in drivers and not settings.dev:
        blocked = [p for p in (existing, *existing.parents) if not p.stat().st_mode & 0o001]
        problems += [
            f"the user {settings.process_user} has no permission to enter {p}" for p in blocked
        ]
    actions = Actions(settings.actions, AgentFolder(folder).actions, boot_id="").available()
    facts = with_detected(settings.facts, folder)
    lacks = missing_for_features(settings, facts, missing)
    features = usable_features(lacks)
    warnings = (
        [NO_CONNTRACK] if PRIVATE_NETWORK in features and not shutil.which("conntrack") else []
    )
    if settings.disk_key == "none" and not settings.dev:
        warnings.append("the host's token and its tasks' secrets are kept unencrypted on its disk")
    return Readiness(facts, drivers, list(actions), problems, missing, features, lacks, warnings)
