"""Finds the token that started or updated a workflow, from the header that the gateway adds."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.worker import (
    HandleUpdateInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from ..schemas.names import CALLER_HEADER

_updater: ContextVar[str | None] = ContextVar("updater", default=None)


def starter() -> str | None:
    return _stamp(workflow.info().headers)


def updater() -> str | None:
    return _updater.get()


def _stamp(headers: Mapping[str, Payload]) -> str | None:
    payload = headers.get(CALLER_HEADER)
    return str(workflow.payload_converter().from_payload(payload)) if payload else None


class _Inbound(WorkflowInboundInterceptor):
    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        _updater.set(_stamp(input.headers))
        return await super().handle_update_handler(input)


class CallerInterceptor(Interceptor):
    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return _Inbound
