"""The variables that each of a dev stack's processes starts with."""

import os

from ...host.environment import without_settings
from ..settings import read_settings
from .tools import search_path

DEV_DEFAULTS = {
    "TW_HEARTBEAT_INTERVAL": "1s",
    "TW_SUSPECT_AFTER": "5s",
    "TW_LOST_AFTER": "10s",
    "TW_KEEP_PROFILE_FOR": "3s",
    "TW_KEEP_OLD_VOLUMES_FOR": "30s",
    "TW_OWNERS_TURN": "10s",
    "TW_AUTOSCALE_INTERVAL": "2s",
    "TW_AUTOSCALE_WARM_UP": "3s",
    "TW_REBALANCE_INTERVAL": "1h",
}
# A shell that is set up for another installation must not point the stack's parts at it.
_NOT_INHERITED = (
    "TW_URL",
    "TW_TOKEN",
    "TW_TEMPORAL_",
    "TW_TLS_",
    "TW_AGENT_",
    "TW_BROKER_",
    "TW_SHARD",
    "TW_OLD_SECRET_KEY",
)


def plain_environment() -> dict[str, str]:
    """The caller's environment without the TW_ variables. Hosts start from this."""
    env = without_settings()
    unproxied = ",".join(filter(None, ["127.0.0.1", env.get("no_proxy") or env.get("NO_PROXY")]))
    return env | {
        "PATH": search_path(),
        "PYTHONUNBUFFERED": "1",
        "NO_PROXY": unproxied,
        "no_proxy": unproxied,
    }


def control_plane_environment() -> dict[str, str]:
    """For servers and schedulers: the caller's settings over the dev defaults."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TW_") and value and not name.startswith(_NOT_INHERITED)
    }
    defaults = {name: value for name, value in DEV_DEFAULTS.items() if name not in inherited}
    # Check the values here, so that the user sees one error and need not read each process's log.
    read_settings(database_url="", **{name[3:].lower(): value for name, value in defaults.items()})
    return plain_environment() | defaults | inherited
