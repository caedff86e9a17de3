"""Runs the product's procedures without Temporal, one step at a time and on the test's clock.

The workflows and their steps are the real ones. Only `workflows.calls` is replaced.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from opentwine.activities.steps import ALL_STEPS
from opentwine.schemas.errors import Refusal, Unavailable
from opentwine.schemas.messages.steps import StepCall
from opentwine.workflows import calls
from opentwine.workflows.registry import BY_KIND

STEPS = {step.name: step for step in ALL_STEPS}


@dataclass
class Suspend:
    """The workflow goes on once the condition holds or the time has come."""

    condition: object
    until: float = float("inf")

    def __await__(self):
        yield self


class _StartAgain(Exception):
    pass


class Procedures:
    def __init__(self, now, run_step, on_host):
        """`run_step(step, call)` is an activity. `on_host(host, request)` is a coroutine."""
        self._now, self._run_step, self._on_host = now, run_step, on_host
        self._runs = {}

    def signal(self, kind, key):
        self._start(kind, key).signalled = True

    def terminate_all(self):
        for _, coroutine, _ in self._runs.values():
            coroutine.close()
        self._runs = {}

    @property
    def running(self):
        return sorted(self._runs)

    @property
    def timers(self):
        return [waiting.until for _, _, waiting in self._runs.values()]

    def advance(self, only=None):
        """Lets each workflow that can go on do so. Returns whether any did."""
        now = self._now()
        ready = [
            name
            for name, (_, _, waiting) in sorted(self._runs.items())
            if only in (None, name[0]) and (waiting.condition() or waiting.until <= now)
        ]
        with self._patched():
            for name in ready:
                self._resume(name)
        return bool(ready)

    def _start(self, kind, key):
        if (kind, key) not in self._runs:
            workflow = BY_KIND[kind](key)
            self._runs[kind, key] = (workflow, workflow.run(key), Suspend(lambda: True))
        return self._runs[kind, key][0]

    def _resume(self, name):
        workflow, coroutine, _ = self._runs[name]
        try:
            self._runs[name] = (workflow, coroutine, coroutine.send(None))
        except StopIteration:
            del self._runs[name]
        except _StartAgain:
            del self._runs[name]
            self._start(*name)

    @contextmanager
    def _patched(self):
        async def control(name, result, call, summary):
            assert summary
            call = StepCall.model_validate_json(call.model_dump_json())
            while True:
                try:
                    return result.model_validate(
                        json.loads(self._run_step(STEPS[name], call).model_dump_json())
                    )
                except Unavailable:
                    await Suspend(lambda: False, self._now() + 2)
                except Refusal as refusal:
                    raise calls.StepRefused(str(refusal), type=refusal.code) from None

        async def wait(condition, seconds, summary):
            await Suspend(condition, self._now() + seconds)

        async def on_host(host, name, reply, request, **_):
            return await self._on_host(host, request)

        async def together(awaitables):
            return [await each for each in awaitables]

        async def start_children(name, kind, keys):
            for key in keys:
                self._start(kind, key)

        def continue_as_new(key):
            raise _StartAgain

        replacements = [control, wait, on_host, together, start_children, continue_as_new]
        with mock.patch.multiple(
            calls,
            **{each.__name__: each for each in replacements},
            set_details=lambda text: None,
            history_is_long=lambda limit: False,
        ):
            yield
