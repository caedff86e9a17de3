"""Tells the region which key this process has, and learns which one is in use."""

import asyncio
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress

from pydantic import SecretStr

from ..schemas.errors import Unavailable
from ..store.db import Database, encryption
from ..store.directory import key_holders
from . import process


class KeyHolder:
    def __init__(
        self,
        database: Database,
        key: SecretStr | None,
        title: str,
        use: Callable[[SecretStr], None] = lambda _: None,
    ) -> None:
        self._database, self._key, self._use = database, key, use
        self._id, self._name = uuid.uuid4().hex, f"{title} on {socket.gethostname()}"

    async def check_in(self) -> None:
        if self._key:
            await self._database.call(key_holders.check_in, self._id, self._name, self._key)
            self._use(await self._database.call(encryption.key_in_use, self._key))

    async def run(self) -> None:
        try:
            await process.repeat("use the key", key_holders.CHECK_IN_PERIOD, self.check_in)
        finally:
            with suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(self._database.call(key_holders.check_out, self._id), 1)
