"""The socket through which `tw dev crash` and `tw dev start` reach a running stack."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...schemas.errors import BadInput, Refusal, Unavailable
from .processes import short_path

_SOCKET = "control.sock"


def ask(folder: Path, command: str, **arguments: Any) -> Any:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            with short_path(folder) as (_, path):
                connection.connect(f"{path}/{_SOCKET}")
            connection.sendall(json.dumps([command, arguments]).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply = json.loads(replies.readline())
        except PermissionError:
            raise Unavailable(f"the dev stack in {folder} belongs to another user") from None
        except (OSError, ValueError):
            raise Unavailable(
                f"no dev stack is ready in {folder}: start one with `tw dev`, or give its --dir"
            ) from None
    if "error" in reply:
        raise (BadInput if reply["code"] == BadInput.code else Unavailable)(reply["error"])
    return reply["result"]


@contextlib.contextmanager
def serving(folder: Path, *handlers: Callable[..., Any]) -> Iterator[None]:
    """Serves each handler as a command with the handler's name."""
    commands = {handler.__name__: handler for handler in handlers}

    def answer(connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as requests:
            try:
                command, arguments = json.loads(requests.readline())
                reply = {"result": commands[command](**arguments)}
            except Refusal as refusal:
                reply = {"error": str(refusal), "code": refusal.code}
            except Exception as error:
                reply = {"error": f"the dev stack failed: {error!r}", "code": Unavailable.code}
            connection.sendall(json.dumps(reply).encode() + b"\n")

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    (folder / _SOCKET).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with short_path(folder) as (_, path):
            listener.bind(f"{path}/{_SOCKET}")
        (folder / _SOCKET).chmod(0o600)
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield
        finally:
            (folder / _SOCKET).unlink(missing_ok=True)
            listener.shutdown(socket.SHUT_RDWR)
