"""Writes to a running etcd or ZooKeeper job, and watches it as its own clients would."""

import base64
import contextlib
import itertools
import logging
import re
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import httpx
from kazoo.client import KazooClient
from kazoo.exceptions import KazooException
from kazoo.handlers.threading import KazooTimeoutError

from opentwine.sdk import Client

Address = tuple[str, int]

FAULTS = (OSError, httpx.HTTPError, KazooException, KazooTimeoutError)
_CALL = 3.0


class Service(ABC):
    """`with service:` keeps writing, and counts the members that take connections."""

    name: str

    def __init__(self, client: Client) -> None:
        self._client = client
        self.addresses: list[Address] = []
        self.acknowledged: set[str] = set()
        self.fewest_up = 0
        self.longest_pause = 0.0
        self.last_write = 0.0
        self._stop = threading.Event()
        self._numbers = itertools.count()
        self._threads = [
            threading.Thread(target=self._repeat, args=[step], daemon=True)
            for step in (self._write_one, self._count_up)
        ]

    @abstractmethod
    def write(self, key: str) -> None: ...

    @abstractmethod
    def keys(self, member: Address) -> set[str]: ...

    @abstractmethod
    def term(self, member: Address) -> int:
        """Grows by one with each election."""

    @abstractmethod
    def members(self, member: Address) -> set[str]:
        """The hosts' addresses in the service's own member list."""

    def find_members(self) -> list[Address]:
        tasks = self._client.jobs.status(self.name).tasks
        self.addresses = [(t.address, t.ports["client"]) for t in tasks if t.address and t.ports]
        return self.addresses

    def start_counting(self) -> None:
        self.fewest_up, self.longest_pause = len(self.find_members()), 0.0

    def __enter__(self) -> Self:
        self.start_counting()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._stop.wait(0.1):
            step()

    def _write_one(self) -> None:
        key = f"k{next(self._numbers)}"
        with contextlib.suppress(*FAULTS):
            self.write(key)
            now = time.monotonic()
            self.longest_pause = max(self.longest_pause, now - (self.last_write or now))
            self.last_write = now
            self.acknowledged.add(key)

    def _count_up(self) -> None:
        up = sum(map(_accepts, self.addresses))
        if up < len(self.addresses):
            # Find the members again, because one may have moved.
            up = sum(map(_accepts, self.find_members()))
            self._stop.wait(0.2)
        self.fewest_up = min(self.fewest_up, up)


def _accepts(member: Address) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(member, _CALL):
        return True
    return False


class Etcd(Service):
    name = "etcd"

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._http = httpx.Client(trust_env=False, timeout=_CALL)
        self._turn = itertools.count()

    def _call(self, member: Address, path: str, **body: Any) -> Any:
        url = f"http://{member[0]}:{member[1]}/v3/{path}"
        return self._http.post(url, json=body).raise_for_status().json()

    def write(self, key: str) -> None:
        encoded, members = base64.b64encode(key.encode()).decode(), self.addresses
        self._call(members[next(self._turn) % len(members)], "kv/put", key=encoded, value=encoded)

    def keys(self, member: Address) -> set[str]:
        found = self._call(member, "kv/range", key="AA==", range_end="AA==", keys_only=True)
        return {base64.b64decode(pair["key"]).decode() for pair in found.get("kvs", [])}

    def term(self, member: Address) -> int:
        return int(self._call(member, "maintenance/status")["raftTerm"])

    def members(self, member: Address) -> set[str]:
        listed = self._call(member, "cluster/member/list")["members"]
        return {httpx.URL(each["peerURLs"][0]).host for each in listed}


class ZooKeeper(Service):
    name = "zookeeper"

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._session: KazooClient | None = None
        logging.getLogger("kazoo").setLevel(logging.CRITICAL)

    def _connect(self, members: list[Address]) -> KazooClient:
        session = KazooClient(",".join(f"{host}:{port}" for host, port in members))
        session.start(_CALL)
        return session

    def _hang_up(self) -> None:
        session, self._session = self._session, None
        if session:
            session.stop()
            session.close()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._hang_up()

    def write(self, key: str) -> None:
        try:
            self._session = self._session or self._connect(self.addresses)
            self._session.create_async(f"/{key}").get(timeout=_CALL)
        except FAULTS:
            self._hang_up()
            raise

    def keys(self, member: Address) -> set[str]:
        session = self._connect([member])
        try:
            session.sync("/")
            return set(session.get_children("/"))
        finally:
            session.stop()
            session.close()

    def _ask(self, member: Address, word: bytes) -> str:
        with socket.create_connection(member, _CALL) as connection:
            connection.sendall(word)
            return connection.makefile().read()

    def term(self, member: Address) -> int:
        found = re.search("Zxid: (.*)", self._ask(member, b"srvr"))
        if found is None:
            raise ConnectionError(f"{member[0]} is not serving")
        return int(found[1], 16) >> 32

    def members(self, member: Address) -> set[str]:
        return set(re.findall(r"server\.\d+=([\d.]+):", self._ask(member, b"conf")))
