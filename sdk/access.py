"""How a built-in controller calls the tasks of its job."""

from typing import Literal, Protocol

Method = Literal["GET", "POST"]


class TaskAccess(Protocol):
    """Calls that a task's agent makes on the controller's behalf.

    Both methods may raise any exception when the agent or the task cannot be reached.
    """

    async def http(
        self, index: int, port: str, path: str, method: Method, body: str, timeout: float
    ) -> tuple[int, str]:
        """The status and body of a request to the task. `port` is a name from the job's `ports`."""

    async def run(self, index: int, command: list[str], timeout: float) -> tuple[int, str]:
        """The exit code and output of a command run inside the task."""
