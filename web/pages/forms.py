"""Showing a form again, with what was entered: after a mistake, or to preview what it would do."""

from urllib.parse import urlencode

from fastapi import Request, Response
from starlette.datastructures import FormData
from starlette.types import Receive, Scope, Send

# The name of a button that only asks for the form again.
PREVIEW = "preview"


class FormAgain(Response):
    """Answers a POST with the page that a GET of its address shows."""

    def __init__(self, form: FormData, problem: str = "") -> None:
        super().__init__()
        entered = [pair for pair in form.multi_items() if pair[0] not in ("proof", PREVIEW)]
        self._as_get = {"method": "GET", "query_string": urlencode(entered).encode()}
        self._problem = problem

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.get("state", {}) | {"problem": self._problem}
        await scope["app"]({**scope, **self._as_get, "state": state}, receive, send)


def problem_of(request: Request) -> str:
    """What was wrong with the form that this request shows again."""
    return getattr(request.state, "problem", "")
