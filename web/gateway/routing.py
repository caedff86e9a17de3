"""Sends each admitted request to the right Temporal: the region's, or a shard's own.

A Temporal is named as by `Settings.temporal_of`. A task token or page token from a shard's Temporal
gets that name as a prefix before the policy seals it, so the caller cannot change where it leads.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

import grpc
import temporalio.api.workflowservice.v1 as api

from ...schemas.errors import Unavailable
from ...schemas.settings import Settings
from ...store.db import Database
from ...store.directory import shards
from .policy import CONTROLLER_QUEUE, JOB_ID, Forward
from .upstream import Upstream

log = logging.getLogger(__name__)

Headers = Sequence[tuple[str, str]]

_REGION = ""
# Temporal's own tokens are protobuf messages, which never begin with this byte.
_MARK = b"\0"
# An open poll follows its entitlement, and tries a dead Temporal again, after this many seconds.
_RECHECK = 1.0
_TOKEN_IN_REPLY: dict[type, tuple[Any, str]] = {
    api.PollActivityTaskQueueRequest: (api.PollActivityTaskQueueResponse, "task_token"),
    api.GetWorkflowExecutionHistoryRequest: (
        api.GetWorkflowExecutionHistoryResponse,
        "next_page_token",
    ),
}


class Router:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database
        self._upstreams = {name: Upstream(settings.for_shard(name)) for name in settings.temporals}
        self._shards: dict[str, str] = {}
        self._stale_at, self._reading = 0.0, asyncio.Lock()

    async def send(self, forward: Forward, timeout: float, headers: Headers) -> bytes:
        request: Any = forward.request
        name = _take_prefix(request)
        name = forward.temporal if name is None else name
        if name is None and len(self._upstreams) > 1:
            if isinstance(request, api.PollActivityTaskQueueRequest):
                return await self._poll(forward, timeout, headers)
            if isinstance(request, api.GetSystemInfoRequest | api.DescribeNamespaceRequest):
                return await self._ask_any(forward, timeout, headers)
            if "execution" in request.DESCRIPTOR.fields_by_name:
                name = await self._temporal_of_workflow(request.execution.workflow_id)
        return await self._call(name or _REGION, forward, timeout, headers)

    async def _call(self, name: str, forward: Forward, timeout: float, headers: Headers) -> bytes:
        if name not in self._upstreams:
            raise Unavailable(f"this server's TW_SHARD_TEMPORALS lacks {name}")
        upstream = self._upstreams[name]
        request: Any = forward.request
        if hasattr(request, "namespace"):
            request.namespace = upstream.namespace
        data = await upstream.call(forward.path, request.SerializeToString(), timeout, headers)
        if name == _REGION or type(request) not in _TOKEN_IN_REPLY:
            return data
        kind, field = _TOKEN_IN_REPLY[type(request)]
        reply = kind.FromString(data)
        if token := getattr(reply, field):
            setattr(reply, field, _MARK + name.encode() + _MARK + token)
        if getattr(reply, "workflow_namespace", ""):
            reply.workflow_namespace = self._settings.temporal_namespace
        return bytes(reply.SerializeToString())

    async def _ask_any(self, forward: Forward, timeout: float, headers: Headers) -> bytes:
        """Every worker asks these before it polls, so they must not depend on one Temporal."""
        errors = []
        for name in self._upstreams:
            try:
                return await self._call(name, forward, timeout, headers)
            except grpc.aio.AioRpcError as error:
                if name == _REGION and error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                errors.append(error)
        raise errors[0]

    async def _poll(self, forward: Forward, timeout: float, headers: Headers) -> bytes:
        """Polls every Temporal that may have a task for the queue, until one of them replies.

        If two hand out a task at the same moment, one task times out and its workflow asks again.
        """
        request: Any = forward.request
        end = time.monotonic() + timeout - _RECHECK / 2
        polls: dict[str, asyncio.Task[bytes]] = {}
        try:
            while (left := end - time.monotonic()) > 0:
                wanted = await self._temporals_of_queue(request.task_queue.name)
                for name in polls.keys() - wanted:
                    polls.pop(name).cancel()
                for name in wanted - polls.keys():
                    polls[name] = asyncio.create_task(self._poll_one(name, forward, end, headers))
                done, _ = await asyncio.wait(
                    polls.values(), timeout=min(left, _RECHECK), return_when="FIRST_COMPLETED"
                )
                if done:
                    return max((poll.result() for poll in done), key=len)
            return b""
        finally:
            for poll in polls.values():
                poll.cancel()

    async def _poll_one(self, name: str, forward: Forward, end: float, headers: Headers) -> bytes:
        """Hides failures, after which a worker would back off and be slow to follow a move."""
        while True:
            try:
                return await self._call(name, forward, end - time.monotonic(), headers)
            except grpc.aio.AioRpcError as error:
                log.debug("cannot poll the Temporal of %s: %s", name or "the region", error)
                await asyncio.sleep(_RECHECK)

    async def _temporals_of_queue(self, queue: str) -> set[str]:
        controller = CONTROLLER_QUEUE.fullmatch(queue)
        if controller is None:
            # An agent of 0.1.0 takes no wake-ups, so it cannot know which Temporal calls it.
            return set(self._upstreams)
        async with self._reading:
            if time.monotonic() > self._stale_at:
                self._shards = await self._database.call(shards.by_entitlement)
                self._stale_at = time.monotonic() + _RECHECK
        return {self._settings.temporal_of(self._shards.get(controller[1]))}

    async def _temporal_of_workflow(self, workflow_id: str) -> str:
        job = JOB_ID.fullmatch(workflow_id)
        shard = await self._database.call(shards.of_job, job[1]) if job else None
        return self._settings.temporal_of(shard)


def _take_prefix(request: Any) -> str | None:
    """Names the Temporal that made the request's token, and gives the token its original form."""
    is_history = isinstance(request, api.GetWorkflowExecutionHistoryRequest)
    field = "next_page_token" if is_history else "task_token"
    token: bytes = getattr(request, field, b"")
    if not token.startswith(_MARK):
        return _REGION if token else None
    _, name, original = token.split(_MARK, 2)
    setattr(request, field, original)
    return name.decode()
