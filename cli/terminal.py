"""Connects this process's standard streams, or its terminal, to a command in a task."""

import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

from ..schemas.errors import BadInput, Refusal
from ..schemas.messages.streams import Terminal

if TYPE_CHECKING:
    from ..schemas.messages.relay import Stream
    from ..sdk.client.streams import TaskStream

_READ_BYTES = 128 * 1024


def this_terminal() -> Terminal:
    """Has the usual size if no standard stream is a terminal."""
    terminal = Terminal(term=os.environ.get("TERM") or Terminal().term)
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return terminal.model_copy(update={"rows": rows, "columns": columns})
    return terminal


@contextlib.contextmanager
def raw_mode(stream: "TaskStream") -> Iterator[None]:
    """Passes every key on, Ctrl-C included, and every change of the window's size."""

    def resize(*_: object) -> None:
        terminal = this_terminal()
        stream.resize(terminal.rows, terminal.columns)

    with contextlib.ExitStack() as undo:
        # These would otherwise end the process with its terminal still raw.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            undo.callback(signal.signal, number, signal.signal(number, _exit))
        undo.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
        resize()
        if os.isatty(0):
            undo.callback(_restore, termios.tcgetattr(0))
            # TCSADRAIN keeps what was typed ahead.
            tty.setraw(0, termios.TCSADRAIN)
        yield


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


def _restore(modes: list[int | list[bytes | int]]) -> None:
    with contextlib.suppress(termios.error):  # The terminal has been closed.
        termios.tcsetattr(0, termios.TCSADRAIN, modes)


def exchange(stream: "TaskStream", stdin: bool) -> Iterator[tuple["Stream", bytes]]:
    """Yields the command's output, while a thread sends it standard input."""
    failures: list[OSError] = []

    def send_input() -> None:
        with contextlib.suppress(Refusal, CancelledError):  # The stream has been closed.
            try:
                while stdin and (data := os.read(0, _READ_BYTES)):
                    if not stream.write(data):
                        return
                stream.close_input()
            except OSError as error:
                # The command must not take the input that it has so far for all of it.
                failures.append(error)
                stream.close()

    threading.Thread(target=send_input, daemon=True).start()
    try:
        yield from stream
    except (Refusal, CancelledError):
        if failures:
            raise BadInput(f"standard input cannot be read: {failures[0].strerror}") from None
        raise
