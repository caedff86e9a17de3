"""Checks whether this host can run tasks with `network: private`."""

import contextlib
import shutil
from ipaddress import IPv4Address

from .cni import PLUGINS, plugin_path
from .settings import NetworkSettings

NO_CONNTRACK = (
    "conntrack is not installed, so a UDP socket that is in use does not follow its target"
)
_PACKAGES = {"nft": "nftables", "ip": "iproute2", "nsenter": "util-linux", "unshare": "util-linux"}


def missing_for_network(address: str, settings: NetworkSettings) -> list[str]:
    """Returns a sentence for each unmet requirement, besides those of any container."""
    missing = [
        f"{tool} is not installed (package {package})"
        for tool, package in _PACKAGES.items()
        if not shutil.which(tool)
    ]
    if not all(shutil.which(plugin, path=plugin_path()) for plugin in PLUGINS):
        missing.append(
            f"the CNI plugins {' and '.join(PLUGINS)} are not in {plugin_path()} "
            "(package containernetworking-plugins; CNI_PATH names other folders)"
        )
    if ":" in address:
        missing.append(f"the host's address {address} is not IPv4")
    with contextlib.suppress(ValueError):  # The address may be a DNS name.
        if IPv4Address(address) in settings.subnet:
            missing.append(f"the host's address is in {settings.subnet}: set TW_AGENT_TASK_SUBNET")
    return missing
