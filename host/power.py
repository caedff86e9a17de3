"""Simulates a power cut for one agent's tasks. The dev stack and the tests use it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .actions import action_monitor
from .containers.driver import ContainerDriver
from .containers.images import ImageStore
from .containers.mounts import unmount
from .containers.runtime import Container
from .folder import AgentFolder
from .monitored import Monitored
from .network.router import Router


def kill_tasks(agent_dir: Path) -> None:
    """Kills every task and action of that folder, and undoes its mounts and its network.

    Kill the agent first.
    """
    with ThreadPoolExecutor(1) as thread:  # The caller may have an event loop of its own.
        thread.submit(asyncio.run, _kill_all(AgentFolder(Path(agent_dir)))).result()


async def _kill_all(folder: AgentFolder) -> None:
    monitors = [action_monitor(run) for run in folder.actions.glob("*")]
    containers = []
    for attempt in folder.attempts_present():
        for folders in folder.of_attempt(*attempt).with_parts():
            unmount(folders.network.namespace)
            if Container(folders).folder.exists():
                containers.append(ContainerDriver(ImageStore(folder.images)).tear_down(folders))
            else:
                monitors.append(Monitored(folders.root, folders.id))
    await asyncio.gather(*containers, *(monitor.cut_power() for monitor in monitors))
    await Router(folder).remove()
