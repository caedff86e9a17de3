"""Stops processes with SIGSTOP for the length of a block."""

from contextlib import contextmanager, suppress

import psutil


@contextmanager
def frozen(process, *, with_children):
    family = [process]
    try:
        process.suspend()
        family += process.children(recursive=True) if with_children else []
        for member in family[1:]:
            with suppress(psutil.NoSuchProcess):
                member.suspend()
        yield
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.resume()
