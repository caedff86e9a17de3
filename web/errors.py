"""The one shape of error: {"error": {"code", "message"}}."""

import json
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from ..schemas.errors import BadInput, Refusal


def error_response(status: int, code: str, message: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    # A message may quote what the caller sent.
    printable = message.encode(errors="replace").decode()
    return JSONResponse({"error": {"code": code, "message": printable}}, status, headers)


def describe_problems(problems: Sequence[Any]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])):.200}: {each['msg']}" for each in problems[:5]
    )


def first_problem(error: ValidationError, *where: str) -> BadInput:
    """`error.errors()` would stop the whole process for seconds if there are very many."""
    text = error.json(include_url=False, include_context=False, include_input=False)
    first = json.JSONDecoder().raw_decode(text, 1)[0]
    return BadInput(describe_problems([first | {"loc": [*where, *first["loc"]]}]))


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> JSONResponse:
        return error_response(error.status, error.code, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(BadInput.status, BadInput.code, describe_problems(error.errors()))

    @app.exception_handler(HTTPException)
    async def from_framework(_: Request, error: HTTPException) -> JSONResponse:
        code = HTTPStatus(error.status_code).name.lower()
        if isinstance(error.__cause__, Refusal):
            code = error.__cause__.code
        response = error_response(error.status_code, code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> JSONResponse:
        return error_response(500, "internal", "the server failed; its log has the details")
