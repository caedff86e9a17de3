"""Signing in, with a token or with a link from `tw ui`, and signing out."""

import re
from typing import Annotated

from fastapi import Form, Request, Response

from ...schemas.access import Caller
from ...schemas.errors import Forbidden, Unauthenticated
from ...schemas.views.sign_in import LOCAL_PATH
from ...store.directory import sign_in_links, tokens
from ..context import ServicesDep
from .rendering import render
from .visit import VisitDep, ask_to_sign_in, go_to, page_router, sessions_of

router = page_router()


def _let_in(request: Request, caller: Caller, then: str) -> Response:
    caller.require_reader()
    response = go_to(then if re.fullmatch(LOCAL_PATH, then) else "/")
    sessions_of(request).begin(request, response, caller.token_id)
    return response


@router.get("/sign-in")
async def sign_in_form(request: Request) -> Response:
    return render(request, "sign_in", problem="", then="/")


@router.post("/sign-in")
async def sign_in(
    request: Request,
    services: ServicesDep,
    token: Annotated[str, Form()] = "",
    then: Annotated[str, Form()] = "/",
) -> Response:
    try:
        return _let_in(request, await services.run(tokens.authenticate, token), then)
    except (Unauthenticated, Forbidden) as refusal:
        return ask_to_sign_in(request, str(refusal), then)


@router.get("/sign-in/{code}")
async def follow_link(request: Request, services: ServicesDep, code: str) -> Response:
    try:
        return _let_in(request, *await services.run(sign_in_links.redeem, code))
    except Unauthenticated as refusal:
        # The browser that used the link is opening it again, and is already signed in.
        if sessions_of(request).find(request):
            return go_to("/")
        return ask_to_sign_in(request, str(refusal), "/")


@router.post("/sign-out")
async def sign_out(visit: VisitDep) -> Response:
    response = go_to("/sign-in")
    sessions_of(visit.request).end(visit.request, response)
    return response
