"""A client of etcd's JSON gateway, so that the demo's figures come from etcd itself."""

import itertools
import secrets
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ...schemas.errors import Unavailable

_PREFIX, _PAST_PREFIX = "demo/", "demo0"
_WRITE_PAUSE = 0.02
_WRITE_TIMEOUT = 1.0
_READ_TIMEOUT = 30.0


@dataclass
class Writes:
    acknowledged: dict[str, str] = field(default_factory=dict)
    # Acknowledged, but not by the first member that was asked.
    retried: int = 0
    # Acknowledged by no member.
    failed: int = 0
    slowest: float = 0.0


class Members:
    """An etcd cluster. `urls` maps each task index to that member's client URL."""

    def __init__(self, urls: Mapping[int, str], http: httpx.Client) -> None:
        self._urls = urls
        self._http = http

    def leader(self) -> tuple[int, int]:
        """Returns the leader's task index and Raft term. Each election begins a new term."""
        deadline = time.monotonic() + _READ_TIMEOUT
        while time.monotonic() < deadline:
            claims = []
            for index in self._urls:
                with suppress(httpx.HTTPError):
                    status = self._call(index, "maintenance/status", {})
                    if status.get("leader") == status["header"]["member_id"]:
                        claims.append((int(status["raftTerm"]), index))
            if claims:
                term, index = max(claims)
                return index, term
            time.sleep(0.1)
        raise Unavailable("etcd has no leader")

    def start_times(self) -> dict[int, float]:
        """When each member's process started, according to its own metrics."""
        return {
            index: family.samples[0].value
            for index, url in self._urls.items()
            for family in text_string_to_metric_families(self._http.get(f"{url}/metrics").text)
            if family.name == "process_start_time_seconds"
        }

    def missing(self, written: Mapping[str, str]) -> set[str]:
        """The keys that any member lacks, or has with another value."""
        everything = {"key": _encode(_PREFIX), "range_end": _encode(_PAST_PREFIX)}
        lost = set()
        for index in self._urls:
            pairs = self._call(index, "kv/range", everything).get("kvs", [])
            stored = {_decode(pair["key"]): _decode(pair.get("value", "")) for pair in pairs}
            lost |= {key for key, value in written.items() if stored.get(key) != value}
        return lost

    @contextmanager
    def writing(self) -> Iterator[Writes]:
        """Writes new keys until the block ends, to each member in turn."""
        writes, stop = Writes(), threading.Event()

        def keep_writing() -> None:
            for number in itertools.count():
                self._write(number, writes)
                if stop.wait(_WRITE_PAUSE):
                    return

        writer = threading.Thread(target=keep_writing, daemon=True)
        writer.start()
        try:
            yield writes
        finally:
            stop.set()
            writer.join()

    def _write(self, number: int, writes: Writes) -> None:
        """Writes one key. Like etcd's own clients, it tries the other members if one fails."""
        key, value = f"{_PREFIX}{number:08}", secrets.token_hex(8)
        body = {"key": _encode(key), "value": _encode(value)}
        indexes, began = list(self._urls), time.monotonic()
        for tries in range(len(indexes)):
            with suppress(httpx.HTTPError):
                self._call(indexes[(number + tries) % len(indexes)], "kv/put", body, _WRITE_TIMEOUT)
                writes.acknowledged[key] = value
                writes.retried += tries > 0
                writes.slowest = max(writes.slowest, time.monotonic() - began)
                return
        writes.failed += 1

    def _call(
        self, index: int, path: str, body: dict[str, str], timeout: float = _READ_TIMEOUT
    ) -> Any:
        answer = self._http.post(f"{self._urls[index]}/v3/{path}", json=body, timeout=timeout)
        return answer.raise_for_status().json()


@contextmanager
def connect(urls: Mapping[int, str]) -> Iterator[Members]:
    with httpx.Client(trust_env=False, timeout=_READ_TIMEOUT) as http:
        try:
            yield Members(urls, http)
        except httpx.HTTPError as error:
            raise Unavailable(f"etcd does not answer at {error.request.url}: {error}") from None


def _encode(text: str) -> str:
    return b64encode(text.encode()).decode()


def _decode(text: str) -> str:
    return b64decode(text).decode()
