"""`tw install agent`: the steps that make this machine a host of a region."""

import asyncio
import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...host.containers.mounts import on_btrfs, on_xfs
from ...host.folder import AgentFolder
from ...host.joining import with_token
from ...host.link import HttpClient
from ...host.network.cni import PLUGINS, plugin_path
from ...host.readiness import check_host
from ...host.service_status import ENROLLED
from ...host.settings import AgentSettings
from ...schemas.errors import BadInput, Conflict, Refusal, Unavailable
from . import env_files, reach, units
from .layout import Layout
from .steps import SERVICE_PATH, Plan, new_plan, run

# Debian's and Ubuntu's package for each program that an agent runs.
_PACKAGES = {
    "runc": "runc",
    "conmon": "conmon",
    "skopeo": "skopeo",
    "umoci": "umoci",
    "nft": "nftables",
    "ip": "iproute2",
    "conntrack": "conntrack",
    "rsync": "rsync",
    "restic": "restic",
}


@dataclass(frozen=True)
class Request:
    # To the settings in agent.env. An empty value removes one.
    changes: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)
    join_token: str = ""
    # The text of the CA certificate to trust.
    authority: str = ""
    install_packages: bool = True
    timeout: float = 300


def plan_removal(layout: Layout) -> Plan:
    plan = new_plan()
    units.remove(plan, layout, [units.AGENT])
    return plan


def missing_packages(settings: AgentSettings) -> list[str]:
    folder = next(path for path in (settings.folder, *settings.folder.parents) if path.exists())
    wanted = _PACKAGES | ({"btrfs": "btrfs-progs"} if on_btrfs(folder) else {})
    wanted |= {"xfs_quota": "xfsprogs"} if on_xfs(folder) else {}
    missing = [name for tool, name in wanted.items() if not shutil.which(tool, path=SERVICE_PATH)]
    has_plugins = all(shutil.which(plugin, path=plugin_path()) for plugin in PLUGINS)
    return missing + ["containernetworking-plugins"] * (not has_plugins)


def saved_token(settings: AgentSettings) -> str:
    """The token that the agent would use, or "" if it must still join."""
    if settings.token and not settings.join_token:
        return settings.token
    return AgentFolder(settings.folder).saved_token()


class Installation:
    def __init__(self, layout: Layout, request: Request) -> None:
        self.layout, self.request = layout, request
        self.values = env_files.with_changes(env_files.values_in(layout.agent_env), request.changes)
        if request.authority:
            self.values.pop("TW_CA_FILE", None)
        self.settings = AgentSettings.read(
            self.values | {"TW_JOIN_TOKEN": request.join_token}
            if request.join_token
            else self.values,
            request.facts,
        )
        if request.join_token:
            # The token that joining saves in the folder is used only if the settings have none.
            self.values.pop("TW_TOKEN", None)
        if request.facts:
            facts = json.loads(self.values.get("TW_AGENT_FACTS", "{}"))
            facts |= {**request.facts, "labels": self.settings.facts.labels}
            self.values["TW_AGENT_FACTS"] = json.dumps(facts)
        if request.authority:
            self.values["TW_CA_FILE"] = str(layout.agent_ca)
        # The token is for this name, so the host keeps it even if the machine is renamed.
        self.values["TW_AGENT_NAME"] = self.settings.facts.name
        self.token = saved_token(self.settings)

    def make_plan(self) -> Plan:
        layout, settings, plan = self.layout, self.settings, new_plan()
        if not (settings.urls and (self.token or settings.join_token)):
            raise BadInput(
                "a new host needs --url and --join-token: `tw install server` prints the whole "
                "line, also when it is run again"
            )
        units.check_program(plan, sandboxed=False)
        # This comes before any change, so that a mistake leaves a working host as it is.
        plan.add(f"check that {', '.join(settings.urls)} answers", self._check_server)
        uses_apt = self.request.install_packages and shutil.which("apt-get")
        packages = missing_packages(settings) if uses_apt else []
        if packages:
            plan.add(f"install the packages {', '.join(packages)}", partial(_install, packages))
        plan.add("check that this host can run tasks", self._check_host)
        plan.folder(layout.config, 0o755)
        if self.request.authority:
            plan.file(layout.agent_ca, self.request.authority)
        if not self.token:
            plan.add(f"join as {settings.facts.name}", lambda: asyncio.run(self._join()))
        text = env_files.rewritten(layout.agent_env, self.values)
        plan.file(
            layout.agent_env, text, 0o600, env_files.changed_names(layout.agent_env, self.values)
        )
        units.write(plan, layout, [units.AGENT])
        start = partial(self._start, anew=bool(packages))
        plan.add(f"start {units.AGENT}, and wait until it has enrolled", start)
        plan.results["name"] = settings.facts.name
        return plan

    def _check_server(self) -> None:
        tls = reach.trusting(self.settings.ca_file, self.request.authority)
        findings = reach.check_servers(self.settings, tls, self.token)
        if not any(each.level == "ok" for each in findings) or any(
            each.level == "problem" for each in findings
        ):
            raise Refusal("\n".join(each.sentence for each in findings if each.level != "ok"))

    def _check_host(self) -> str:
        readiness = check_host(self.settings)
        if readiness.problems:
            raise Conflict("; ".join(readiness.containers_lack + readiness.problems))
        lacks = {**readiness.features_lack, "containers": readiness.containers_lack}
        return "; ".join(f"no {name}: {why[0]}" for name, why in lacks.items() if why)

    async def _join(self) -> None:
        """The installer joins, and not the service, so that the join token is never stored."""
        authority = self.layout.agent_ca if self.request.authority else self.settings.ca_file
        settings, folder = (
            replace(self.settings, ca_file=authority),
            AgentFolder(self.settings.folder),
        )
        # An earlier agent may still be trying a join token that has expired.
        if (self.layout.units / units.AGENT).exists():
            units.systemctl("stop", units.AGENT)
        folder.open()
        with contextlib.closing(folder):
            folder.protect(settings.disk_key)
            async with contextlib.aclosing(HttpClient(settings.urls, authority)) as http:
                try:
                    joining = with_token(settings, folder, http)
                    await asyncio.wait_for(joining, self.request.timeout)
                except TimeoutError:
                    raise Unavailable("no server answered the request to join") from None

    def _start(self, *, anew: bool) -> str:
        # An agent looks for its programs only when it starts.
        if anew:
            units.systemctl("stop", units.AGENT)
        said = units.start(self.layout, [units.AGENT])
        units.wait_until(require_enrolled, [units.AGENT], self.request.timeout)
        return said


def require_enrolled() -> None:
    if not units.state_of(units.AGENT)["StatusText"].startswith(ENROLLED):
        raise Unavailable("the agent has not enrolled with a server")


def _install(packages: list[str]) -> None:
    apt = ["apt-get", "--quiet", "--yes", "--option=DPkg::Lock::Timeout=300"]
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    try:
        run(*apt, "update", env=env)
        run(*apt, "install", "--no-install-recommends", "--no-remove", *packages, env=env)
    except Unavailable as error:
        raise Unavailable(f"{error}\nInstall them yourself, or add --no-packages") from None
