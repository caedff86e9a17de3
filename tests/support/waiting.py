"""Waiting on conditions. Time-outs are generous: they only matter when a test fails."""

import asyncio
import inspect
import time

DEFAULT_TIMEOUT = 90


def wait_until(condition, timeout=DEFAULT_TIMEOUT, *, holds=bool, ignoring=(), interval=0.1):
    """Calls `condition` until `holds` accepts what it returns, and returns that.

    An AssertionError, or an exception in `ignoring`, counts as "not yet". For a failure that shows
    more than False, split the two: `wait_until(lambda: stack.job("web"), holds=is_running)`.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        try:
            if holds(last := condition()):
                return last
        except (AssertionError, *_as_tuple(ignoring)) as error:
            last = error
        _fail_after(deadline, timeout, condition, last)
        time.sleep(interval)


async def eventually(condition, timeout=DEFAULT_TIMEOUT, *, holds=bool, ignoring=(), interval=0.1):
    """`wait_until` that leaves the event loop running. The condition may return an awaitable."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = condition()
            if holds(last := await last if inspect.isawaitable(last) else last):
                return last
        except (AssertionError, *_as_tuple(ignoring)) as error:
            last = error
        _fail_after(deadline, timeout, condition, last)
        await asyncio.sleep(interval)


def holds_for(condition, seconds, *, interval=0.1):
    """Shows that something does not happen: fails as soon as the condition is false."""
    __tracebackhide__ = True
    began = time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds:
        value = condition()
        assert value, f"after {elapsed:.1f}s, {_describe(condition)} gave {value!r}"
        time.sleep(interval)


def _fail_after(deadline, timeout, condition, last):
    __tracebackhide__ = True
    if time.monotonic() > deadline:
        message = f"waited {timeout}s for {_describe(condition)}\nlast value: {last!r:.6000}"
        raise AssertionError(message) from (last if isinstance(last, Exception) else None)


def _describe(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)


def _as_tuple(kinds):
    return kinds if isinstance(kinds, tuple) else (kinds,)
