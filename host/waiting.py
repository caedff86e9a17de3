"""Waiting for an event, a descriptor or a process."""

import asyncio
import contextlib
import os
from collections.abc import Callable


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def until_ready(
    descriptor: int, ready: asyncio.Event | None = None, *, to_write: bool = False
) -> None:
    """Waits until the descriptor can be read or written, or something else sets `ready`."""
    loop, ready = asyncio.get_running_loop(), ready or asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        ready.clear()
        (loop.remove_writer if to_write else loop.remove_reader)(descriptor)


async def until_exit(pid: int, is_ours: Callable[[], bool] = lambda: True) -> None:
    """`is_ours` is asked once the process is pinned, in case another has been given its pid."""
    try:
        descriptor = os.pidfd_open(pid)
    except (OSError, AttributeError):  # It has just exited, or the kernel is before 5.3.
        await asyncio.sleep(0.05)
        return
    try:
        if is_ours():
            await until_ready(descriptor)
    finally:
        os.close(descriptor)
