"""Drives the container driver as the supervisor does, with no agent."""

import contextlib
import secrets
import subprocess

from opentwine.host.commands import running
from opentwine.host.containers.driver import ContainerDriver
from opentwine.host.containers.images import ImageStore
from opentwine.host.containers.settings import ContainerSettings
from opentwine.host.driver import TaskFolders, TaskPlan, VolumeMount
from opentwine.host.logs import LogReader
from opentwine.schemas.task import TaskSpec
from support.images import mounts_under
from support.waiting import eventually


class ContainerHost:
    def __init__(self, folder, image):
        self.folder = folder
        self.image = image
        self.plans = []
        folder.mkdir(exist_ok=True)
        self.restart()

    def restart(self):
        """Simulates an agent restart, which loses everything in memory."""
        settings = ContainerSettings(dev=True, protected=(self.folder,), min_image_age=0)
        self.images = ImageStore(self.folder / "images", settings)
        self.driver = ContainerDriver(self.images, settings)

    def plan(self, script=None, *, image=None, files=(), gpus=(), endpoints=None, **fields):
        image = image or self.image
        name = fields.pop("name", f"a-test.0.{len(self.plans)}.{secrets.token_hex(4)}")
        folders = TaskFolders(name, self.folder / name, self.folder / "logs" / name)
        folders.root.mkdir(exist_ok=True)
        folders.logs.mkdir(parents=True, exist_ok=True)
        fields["resources"] = {"cpu": 1} | fields.get("resources", {})
        if "host_mounts" in fields:
            fields["type"] = "system"
        if script:
            fields["command"] = ["sh", "-c", script]
        spec = TaskSpec.model_validate(fields | {"image": getattr(image, "name", image)})
        volumes = [
            VolumeMount(key, self.folder / "volumes" / key, volume.path, volume.owner)
            for key, volume in spec.volumes.items()
        ]
        for volume in volumes:
            volume.source.mkdir(parents=True, exist_ok=True)
        digest = getattr(image, "digest", None)
        words = (spec.command, spec.args, spec.env)
        plan = TaskPlan(folders, spec, digest, *words, [*files], volumes, [*gpus], endpoints)
        self.plans.append(plan)
        return plan

    async def start(self, plan):
        await self.driver.prepare(plan)
        return await self.driver.start(plan)

    async def finish(self, plan):
        return await self.driver.wait(plan, await self.start(plan))

    async def output(self, script=None, **fields):
        """Runs a task that must succeed, and returns the lines that it printed."""
        plan = self.plan(script, **fields)
        ending = await self.finish(plan)
        assert ending.code == 0, (ending, log_of(plan))
        return log_of(plan)

    async def until_logged(self, plan, line):
        await eventually(lambda: log_of(plan), holds=lambda lines: line in lines, interval=0.02)

    async def execute(self, plan, handle, *command, input=""):
        how = await self.driver.exec_command(plan, handle, command)
        async with running(how) as process:
            output, errors = await process.communicate(input.encode())
        return subprocess.CompletedProcess(command, process.returncode, output.decode(), errors)

    async def close(self):
        for plan in self.plans:
            await self.driver.tear_down(plan.folders)
        await self.images.clear()
        assert mounts_under(self.folder) == []


def log_of(plan):
    """The lines of all parts of the log."""
    with contextlib.closing(LogReader(plan.folders.logs)) as reader:
        pieces = [text for batch in iter(reader.read, []) for _, text in batch]
    return b"".join(pieces).decode().splitlines()


def cgroups_of(plan):
    found = [
        "find",
        "/sys/fs/cgroup",
        "-type",
        "d",
        "-name",
        f"*{plan.folders.id.replace('-', '?')}*",
    ]
    return subprocess.run(found, capture_output=True, text=True).stdout.split()
