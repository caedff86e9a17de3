"""Calls the CNI plugins that link a task's network namespace to the router's."""

import json
import os
import shutil
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from ..containers.tools import ToolError, run_tool

PLUGINS = ("ptp", "host-local")
# Where the plugins' own releases, Debian and Fedora install them.
_USUAL_FOLDERS = "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni"


def plugin_path() -> str:
    return os.environ.get("CNI_PATH") or _USUAL_FOLDERS


class Plugins:
    """The plugins run in the router's namespace, so the settings that they change are its own."""

    def __init__(self, router: Path, leases: Path, subnet: IPv4Network) -> None:
        self._router = router
        self._configuration = {
            "cniVersion": "0.4.0",
            "name": "opentwine",
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": str(subnet),
                "routes": [{"dst": "0.0.0.0/0"}],
                "dataDir": str(leases),
            },
        }

    async def add(self, task: str, namespace: Path) -> tuple[str, str]:
        """Returns the task's address and its gateway."""
        (lease,) = (await self._call("ADD", task, str(namespace)))["ips"]
        return lease["address"].partition("/")[0], lease["gateway"]

    async def delete(self, task: str, namespace: Path) -> None:
        """Also frees the address of a task that was only half added."""
        await self._call("DEL", task, str(namespace) if os.path.ismount(namespace) else "")

    async def _call(self, command: str, task: str, namespace: str) -> Any:
        plugin = shutil.which("ptp", path=plugin_path())
        if plugin is None:
            raise ToolError(f"the CNI plugin ptp is not in {plugin_path()}")
        variables = {
            "COMMAND": command,
            "CONTAINERID": task,
            "NETNS": namespace,
            "IFNAME": "eth0",
            "PATH": plugin_path(),
        }
        settings = [f"CNI_{name}={value}" for name, value in variables.items()]
        argv = ["nsenter", f"--net={self._router}", "env", *settings, plugin]
        try:
            return json.loads(await run_tool(*argv, input=json.dumps(self._configuration)) or "{}")
        except ToolError as error:
            # A plugin reports its errors as JSON on its standard output.
            cause = json.loads(error.output).get("msg") if error.output.startswith(b"{") else error
            raise ToolError(f"the CNI plugin ptp failed: {cause}") from None
