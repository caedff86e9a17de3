"""Notices that a shard's database hangs, so that work for other shards does not wait for it.

A frozen server refuses nothing, and its kernel still answers TCP's keepalives. A slow statement
looks the same to its caller. So when a statement gets no reply, a thread tries a new connection.
While that too gets none, the database counts as down, and the waiting statements fail.
"""

import threading
import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

Result = TypeVar("Result")

# The seconds without a reply after which a statement causes a check, and a check means a hang.
_SLOW_STATEMENT, _SLOW_CONNECTION = 1.0, 3.0


class HangDetector:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters: dict[str, Any] = parameters | {"connect_timeout": 5}
        self._checking = threading.Lock()
        # When the check that is under way began.
        self._unanswered_since: float | None = None
        self.is_closed = False

    @property
    def hangs(self) -> bool:
        since = self._unanswered_since
        return since is not None and time.monotonic() - since > _SLOW_CONNECTION

    def connect(self, **parameters: Any) -> psycopg.Connection[Any]:
        if self.hangs:
            raise psycopg.OperationalError("it does not answer")
        began = time.monotonic()
        try:
            connection = _WatchedConnection.connect(**parameters)
        except psycopg.OperationalError:
            self.check(began)
            raise
        connection.detector = self
        return connection

    def check(self, since: float) -> None:
        if self._checking.acquire(blocking=False):
            self._unanswered_since = since
            threading.Thread(target=self._wait_for_answer, daemon=True).start()

    def _wait_for_answer(self) -> None:
        while not (self.is_closed or self._answers()):
            pass
        self._unanswered_since = None
        time.sleep(_SLOW_STATEMENT)  # A long statement causes one check a second at most.
        self._checking.release()

    def _answers(self) -> bool:
        """A prompt refusal is an answer too."""
        began = time.monotonic()
        try:
            psycopg.connect(**self._parameters).close()
        except psycopg.Error:
            return time.monotonic() - began < _SLOW_CONNECTION
        return True


class _WatchedConnection(psycopg.Connection[Any]):
    detector: HangDetector

    def wait(self, gen: PQGen[Result], *arguments: Any, **keywords: Any) -> Result:
        return super().wait(self._watch(gen), *arguments, **keywords)

    def _watch(self, exchange: PQGen[Result]) -> PQGen[Result]:
        """psycopg resumes this when the socket is ready, and ten times a second while it is not."""
        began = time.monotonic()
        try:
            wanted = next(exchange)
            while True:
                ready = yield wanted
                if not ready and (silence := time.monotonic() - began) > _SLOW_STATEMENT:
                    self._give_up_if_hanging(silence)
                wanted = exchange.send(ready)
        except StopIteration as end:
            result: Result = end.value
            return result

    def _give_up_if_hanging(self, silence: float) -> None:
        self.detector.check(time.monotonic())
        # Only the pool's test of an idle connection uses autocommit. If just this connection's
        # process is frozen, the pool then opens another.
        is_dead = self.autocommit and silence > 2 * _SLOW_STATEMENT + _SLOW_CONNECTION
        if is_dead or self.detector.hangs:
            self.close()
            raise psycopg.OperationalError("it does not answer")
