"""Runs `tw` on a real pseudo-terminal, as a person at a keyboard does."""

import contextlib
import fcntl
import os
import struct
import subprocess
import termios

from support.stack import TW
from support.waiting import DEFAULT_TIMEOUT, wait_until


class Keyboard:
    def __init__(self, stack, *arguments, size=(30, 100)):
        self._master, self._slave = os.openpty()
        os.set_blocking(self._master, False)
        self.resize(*size)
        self.first_modes, self._screen = self.modes(), b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", TW, *map(str, arguments)],
            env=stack.client_environment() | {"TERM": "vt220"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def modes(self):
        return termios.tcgetattr(self._slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def _read(self):
        with contextlib.suppress(BlockingIOError):
            self._screen += os.read(self._master, 65536)
        return self._screen.decode(errors="replace")

    def sees(self, text):
        """Waits for the text. Returns what was shown before it, and forgets both."""
        __tracebackhide__ = True
        screen = wait_until(self._read, holds=lambda screen: text in screen, interval=0.02)
        before, _, after = screen.partition(text)
        self._screen = after.encode()
        return before

    def exit_code(self):
        return self.process.wait(DEFAULT_TIMEOUT)
