"""What `tw doctor` checks on a host."""

from collections.abc import Iterator, Mapping

from ...host.containers.cgroups import systemd_runs
from ...host.readiness import check_host
from ...host.settings import AgentSettings
from ...schemas.errors import Unavailable
from . import agent, reach, units
from .findings import Finding, ok, problem, warning
from .layout import Layout
from .machine_checks import check_disk, check_unit

_JOIN = "Run the `tw install agent` line that `tw install server` prints."
# The first whose words are in a message of `check_host` is its remedy.
_REMEDIES = {
    "root": "Run the agent, and `tw doctor`, as root.",
    "older than": "Upgrade the kernel.",
    "cgroup controller": "Boot with `systemd.unified_cgroup_hierarchy=1` and no `cgroup_disable`.",
    "overlayfs": "Set TW_AGENT_DIR to a folder on ext4, XFS or btrfs.",
    "registry logins": "Write the file again with `skopeo login --authfile FILE REGISTRY`.",
    "no task can run": "Mend what containers lack, or set TW_AGENT_PROCESS_DRIVER=1.",
    "cannot write": "Set TW_AGENT_DIR to a folder that the agent may write to.",
    "permission to enter": "Run `chmod o+x` on that folder, or choose another TW_AGENT_DIR.",
    "not IPv4": "Set TW_AGENT_ADDRESS to an IPv4 address of this host.",
    "unencrypted": "Use systemd 250 or later without TW_AGENT_DISK_KEY=none, or encrypt the disk.",
    "TW_": "Change that setting.",
}


def check_agent(layout: Layout, values: Mapping[str, str]) -> Iterator[Finding]:
    settings, installed = AgentSettings.read(values), layout.agent_env.exists()
    yield from _check_readiness(settings)
    yield check_disk(settings.folder, "Free some space: images, logs and volumes are kept there.")
    if installed:
        yield from check_unit(layout, units.AGENT, "agent")
    else:
        remedy = "Run `tw install server`, or the `tw install agent` line that it prints."
        yield warning("installation", "OpenTwine is not installed on this machine", remedy)
    token = agent.saved_token(settings) if installed else settings.token
    if installed and not (settings.urls and token):
        yield problem("token", "this host has not joined a region", _JOIN)
    if settings.urls:
        yield from reach.check_servers(
            settings, reach.trusting(settings.ca_file), token, of_host=installed
        )
    if installed and systemd_runs() and units.state_of(units.AGENT)["ActiveState"] == "active":
        try:
            agent.require_enrolled()
        except Unavailable as error:
            yield problem("agent", str(error), f"Read `journalctl -u {units.AGENT}`.")


def _check_readiness(settings: AgentSettings) -> Iterator[Finding]:
    readiness = check_host(settings)
    packages = " ".join(agent.missing_packages(settings))
    install = f"Run `apt-get install {packages}`, or the like" if packages else "Install it"
    install += ", and restart the agent."

    def remedy(message: str) -> str:
        return next((text for words, text in _REMEDIES.items() if words in message), install)

    for message in readiness.containers_lack:
        yield (problem if readiness.problems else warning)("containers", message, remedy(message))
    for message in readiness.problems:
        yield problem("tasks", message, remedy(message))
    for feature, lacks in readiness.features_lack.items():
        for message in lacks:
            if message not in readiness.containers_lack:
                yield warning(feature, message, remedy(message))
    for message in readiness.warnings:
        yield warning("tasks", message, remedy(message))
    if not readiness.problems:
        yield ok("tasks", f"this host can run them (drivers: {', '.join(readiness.drivers)})")
