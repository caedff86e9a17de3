"""What service teams import. Each name loads on first use, to keep this import fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..schemas.taskcontrol import Notice as Notice
    from ..schemas.taskcontrol import Operation as Operation
    from ..schemas.taskcontrol import Request as Request
    from ..schemas.taskcontrol import Response as Response
    from ..schemas.taskcontrol import Task as Task
    from .access import TaskAccess as TaskAccess
    from .client import Client as Client
    from .controller import Controller as Controller
    from .controller import approve as approve
    from .controller import hold as hold
    from .worker import Gateway as Gateway
    from .worker import run_controller as run_controller
    from .worker import serve_controller as serve_controller

_EXPORTS = {
    "Client": ".client",
    "Controller": ".controller",
    "Gateway": ".worker",
    "Notice": "..schemas.taskcontrol",
    "Operation": "..schemas.taskcontrol",
    "Request": "..schemas.taskcontrol",
    "Response": "..schemas.taskcontrol",
    "Task": "..schemas.taskcontrol",
    "TaskAccess": ".access",
    "approve": ".controller",
    "hold": ".controller",
    "run_controller": ".worker",
    "serve_controller": ".worker",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name], __name__), name)
