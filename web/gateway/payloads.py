"""Rebuilds callers' payloads and failures so that a workflow can always decode them.

A payload that cannot be decoded fails the workflow's task forever, before our code sees it.
"""

import json

from temporalio.api.common.v1 import Header, Payload, Payloads
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure

from ...formats.json_size import ValueCounter
from ...schemas.access import Caller
from ...schemas.errors import BadInput
from ...schemas.names import CALLER_HEADER

_JSON = b"json/plain"
_NULL = b"binary/null"
_OPAQUE = b"binary/plain"
_MAX_CAUSES = 4


def caller_header(caller: Caller) -> Header:
    return Header(fields={CALLER_HEADER: _payload(_JSON, json.dumps(caller.token_id).encode())})


def arguments(given: Payloads) -> Payloads:
    """Checks the arguments of a start, update or query. Its sender can be told of an error."""
    if len(given.payloads) > 8:
        raise BadInput("too many arguments")
    counter = ValueCounter()
    for payload in given.payloads:
        if _encoding(payload) == _NULL and not payload.data:
            continue
        if _encoding(payload) != _JSON:
            raise BadInput("arguments must be plain JSON: turn off the client's payload codec")
        counter.add(payload.data)
        try:
            json.loads(payload.data.decode())
        except (ValueError, RecursionError) as error:
            raise BadInput(f"an argument is not valid JSON: {error}") from None
    return Payloads(payloads=[_payload(_encoding(each), each.data) for each in given.payloads])


def result(given: Payloads) -> Payloads:
    """Workflows validate raw results themselves, so an unknown encoding is just made binary."""
    if not given.payloads:
        return Payloads(payloads=[_payload(_NULL, b"")])
    first = given.payloads[0]
    encoding = _encoding(first) if _encoding(first) in (_JSON, _NULL) else _OPAQUE
    return Payloads(payloads=[_payload(encoding, first.data)])


def failure(given: Failure, causes: int = _MAX_CAUSES) -> Failure:
    """Copies a failure's text as an application failure, without details or a retry delay."""
    info = given.application_failure_info
    return Failure(
        message=given.message[:2000],
        source=given.source[:100],
        stack_trace=given.stack_trace[-4000:],
        cause=failure(given.cause, causes - 1) if causes and given.HasField("cause") else None,
        application_failure_info=ApplicationFailureInfo(
            type=info.type[:200], non_retryable=info.non_retryable
        ),
    )


def _encoding(payload: Payload) -> bytes:
    return payload.metadata.get("encoding", b"")


def _payload(encoding: bytes, data: bytes) -> Payload:
    return Payload(metadata={"encoding": encoding}, data=data)
