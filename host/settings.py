"""The agent's settings, read from environment variables. `tw agent` turns its flags into these."""

import contextlib
import json
import os
import pwd
import shlex
import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, Self, cast, get_args
from urllib.parse import urlsplit

from pydantic import ValidationError

from ..schemas.errors import BadInput
from ..schemas.inventory import HostFacts
from .containers.cgroups import systemd_runs
from .containers.settings import ContainerSettings
from .disk_key import Protection
from .folder import TOKEN_FILE
from .network.settings import DEFAULT_SUBNET, NetworkSettings

DEFAULT_FOLDER = "/var/lib/opentwine-agent"
# Where `tw install` keeps tokens and keys, and a server's embedded database with its socket.
_INSTALLATION = (Path("/etc/opentwine"), Path("/var/lib/opentwine"))


def _split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def server_urls(text: str, setting: str = "TW_URL") -> list[str]:
    urls = [url.rstrip("/") for url in _split_commas(text)]
    for url in urls:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            valid = valid and "@" not in parts.netloc  # The token is the only login.
        except ValueError:
            valid = False
        if not valid:
            raise BadInput(f"{setting}: {url!r} is not an address like https://tw.example.com:7700")
    return urls


def _boolean(env: Mapping[str, str], name: str) -> bool:
    word = env.get(name, "0").lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise BadInput(f"{name} must be 1 or 0, not {word!r}")
    return word in ("1", "true", "yes", "on")


def _port(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "0")
    if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
        raise BadInput(f"{name} must be a port, not {text!r}")
    return int(text)


def _path(env: Mapping[str, str], name: str) -> Path | None:
    if name not in env:
        return None
    if not Path(env[name]).exists():
        raise BadInput(f"{name}: {env[name]} does not exist")
    return Path(env[name]).absolute()


def _task_subnet(env: Mapping[str, str]) -> IPv4Network:
    text = env.get("TW_AGENT_TASK_SUBNET", str(DEFAULT_SUBNET))
    with contextlib.suppress(ValueError):
        subnet = IPv4Network(text)
        if 8 <= subnet.prefixlen <= 29 and not (subnet.is_loopback or subnet.is_reserved):
            return subnet
    raise BadInput(f"TW_AGENT_TASK_SUBNET: {text!r} is not an IPv4 subnet like {DEFAULT_SUBNET}")


def _disk_key(env: Mapping[str, str], dev: bool) -> Protection:
    is_offered = os.geteuid() == 0 and systemd_runs() and shutil.which("systemd-creds")
    word = env.get("TW_AGENT_DISK_KEY", "auto" if is_offered and not dev else "none")
    if word not in get_args(Protection):
        raise BadInput(f"TW_AGENT_DISK_KEY must be auto, tpm, host or none, not {word!r}")
    return cast(Protection, word)


def _facts(env: Mapping[str, str], flags: Mapping[str, Any]) -> HostFacts:
    try:
        given = {**json.loads(env.get("TW_AGENT_FACTS", "{}"))}
        labels = {**given.get("labels", {}), **flags.get("labels", {})}
    except (ValueError, TypeError) as error:
        raise BadInput(f"TW_AGENT_FACTS is not a JSON object of facts: {error}") from None
    if unknown := sorted(given.keys() - HostFacts.model_fields.keys()):
        known = ", ".join(HostFacts.model_fields)
        raise BadInput(f"TW_AGENT_FACTS has no key {unknown[0]!r}: its keys are {known}")
    given |= {**flags, "labels": labels}
    given["name"] = (
        env.get("TW_AGENT_NAME") or given.get("name") or socket.gethostname().split(".")[0].lower()
    )
    given["address"] = env.get("TW_AGENT_ADDRESS") or given.get("address")
    try:
        return HostFacts.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"the host's {first['loc'][0]}: {cause}") from None


@dataclass(frozen=True)
class AgentSettings:
    urls: list[str]
    token: str = field(repr=False)
    # At the first start, this is exchanged for a host token, which is saved in the folder.
    join_token: str = field(repr=False)
    # If empty, use each server's host name with the port given at enrolment.
    gateways: list[str]
    ca_file: Path | None
    folder: Path
    # Facts set by the operator, which override the detected ones.
    facts: HostFacts
    process_driver: bool
    process_user: str
    actions: Path | None
    dev: bool
    # A dev host in a network namespace of its own, where profiles really set `net.*`.
    own_network: bool
    containers: ContainerSettings
    network: NetworkSettings
    # The block device for volumes. A profile may format it.
    data_device: Path | None
    # Installs a profile's kernel arguments, and reboots.
    reboot_command: list[str]
    # What protects the key that encrypts the token and the secrets in the folder.
    disk_key: Protection
    # Where other agents fetch a volume that is being moved. With 0, any free port.
    copy_port: int = 0

    @classmethod
    def read(cls, variables: Mapping[str, str], facts: Mapping[str, Any] | None = None) -> Self:
        env = {name: value.strip() for name, value in variables.items() if value.strip()}
        dev = _boolean(env, "TW_AGENT_DEV")
        for name in ("TW_TOKEN", "TW_JOIN_TOKEN"):
            if not (env.get(name, "").isascii() and env.get(name, "").isprintable()):
                raise BadInput(
                    f"{name} is not a token: it contains control or non-ASCII characters"
                )
        folder = Path(env.get("TW_AGENT_DIR", DEFAULT_FOLDER)).resolve()
        logins = _path(env, "TW_AGENT_REGISTRY_AUTH")
        containers = ContainerSettings(
            auth_file=logins,
            insecure_registries=tuple(_split_commas(env.get("TW_AGENT_INSECURE_REGISTRIES", ""))),
            image_folders=tuple(map(Path, _split_commas(env.get("TW_AGENT_IMAGE_FOLDERS", "")))),
            dev=dev,
            protected=tuple(path for path in (folder, *_INSTALLATION, logins) if path),
        )
        own_network = _boolean(env, "TW_AGENT_OWN_NETWORK")
        network = NetworkSettings(subnet=_task_subnet(env), shares_machine=dev and not own_network)
        try:
            reboot_command = shlex.split(env.get("TW_AGENT_REBOOT_COMMAND", ""))
        except ValueError as error:
            raise BadInput(f"TW_AGENT_REBOOT_COMMAND: {error}") from None
        return cls(
            urls=server_urls(env.get("TW_URL", "")),
            token=env.get("TW_TOKEN", ""),
            join_token=env.get("TW_JOIN_TOKEN", ""),
            gateways=_split_commas(env.get("TW_TEMPORAL_ADDRESS", "")),
            ca_file=_path(env, "TW_CA_FILE"),
            folder=folder,
            facts=_facts(env, facts or {}),
            process_driver=dev or _boolean(env, "TW_AGENT_PROCESS_DRIVER"),
            process_user=env.get("TW_AGENT_PROCESS_USER", "nobody"),
            actions=_path(env, "TW_AGENT_ACTIONS"),
            dev=dev,
            own_network=own_network,
            containers=containers,
            network=network,
            data_device=_path(env, "TW_AGENT_DATA_DEVICE"),
            reboot_command=reboot_command,
            disk_key=_disk_key(env, dev),
            copy_port=_port(env, "TW_AGENT_COPY_PORT"),
        )

    def require_server(self) -> None:
        if not self.urls:
            raise BadInput("the agent needs a server's address: set TW_URL or pass --url")
        if not (self.token or self.join_token or (self.folder / TOKEN_FILE).exists()):
            raise BadInput(
                "the agent needs its token in TW_TOKEN: make one with "
                f"`tw token create --role host --host {self.facts.name}`, or pass --join-token"
            )
        if self.ca_file:
            # Imported only here, since it would add to every agent's memory.
            from ..formats.certificates import check_authority, read_pem

            hosts = [each.rpartition(":")[0] for each in self.gateways]
            hosts = hosts or [urlsplit(url).hostname or "" for url in self.urls]
            check_authority("TW_CA_FILE", read_pem("TW_CA_FILE", self.ca_file) or b"", hosts)

    def process_owner(self) -> tuple[int, int]:
        """The uid and gid of plain processes outside the dev stack."""
        if os.geteuid() != 0:
            raise BadInput("the process driver needs root, to run tasks as another user")
        name = self.process_user
        try:
            user = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
        except KeyError:
            raise BadInput(f"TW_AGENT_PROCESS_USER: this host has no user {name!r}") from None
        if user.pw_uid == 0:
            raise BadInput("TW_AGENT_PROCESS_USER must be an unprivileged user, not root")
        return user.pw_uid, user.pw_gid
