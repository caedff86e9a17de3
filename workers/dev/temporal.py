"""A real Temporal server: the `temporal` program's own, on SQLite."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest, WorkflowServiceStub

from .processes import Processes, short_path
from .tools import TEMPORAL, find_tool

NAMESPACE = "default"
_PRAGMAS = ("journal_mode=WAL", "synchronous=NORMAL")
_DYNAMIC_CONFIG = (
    # Each host has a queue with one poller, which would otherwise wait on the wrong partition.
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    # The defaults allow only a few activities a second, one after another.
    "history.transferProcessorMaxPollRPS=500",
    "history.timerProcessorMaxPollRPS=500",
    # Open polls count against this, and a simulated host holds one while it is awake.
    "frontend.namespaceCount=20000",
)
# Options of `temporal server start-dev`.
TUNING = (
    *(f"--sqlite-pragma={pragma}" for pragma in _PRAGMAS),
    *(f"--dynamic-config-value={value}" for value in _DYNAMIC_CONFIG),
)


@dataclass
class Temporal:
    processes: Processes
    folder: Path
    port: int
    ui_port: int | None = None
    name: str = "temporal"

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def start(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        command = [str(find_tool(TEMPORAL)), "server", "start-dev", "--log-level=warn"]
        command += ["--ip=127.0.0.1", f"--port={self.port}"]
        command += [f"--ui-port={self.ui_port}" if self.ui_port else "--headless"]
        command += TUNING
        with short_path(self.folder) as (descriptor, path):
            command += [f"--db-filename={path}/temporal.db"]
            # A bare environment keeps out the user's own Temporal settings.
            env = {"PATH": os.defpath, "HOME": str(self.folder)}
            self.processes.start(self.name, command, env, pass_fds=[descriptor])
        self.processes.wait_until(
            "Temporal to answer", lambda: self.last_poll("ready") is not None, [self.name]
        )

    def stop(self) -> None:
        # It has nothing to save, and an orderly stop waits for every open poll.
        self.processes.kill(self.name)

    def last_poll(self, queue: str) -> float | None:
        """When a worker last asked the queue for an activity: 0 if never, None if unknown."""
        request = DescribeTaskQueueRequest(
            namespace=NAMESPACE,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.address, options) as channel:
            try:
                answer = WorkflowServiceStub(channel).DescribeTaskQueue(request, timeout=5)
            except grpc.RpcError:
                return None
        times = [poller.last_access_time.ToNanoseconds() / 1e9 for poller in answer.pollers]
        return float(max(times, default=0))
