"""Signing in, with a token or with a link from `tw ui`, and signing out."""

import re
from typing import Annotated

from fastapi import Form, Request, Response

from ...schemas.access import Caller
from ...schemas.errors import Forbidden, Unauthenticated
from ...schemas.views.sign_in import LOCAL_PATH
from ...store.directory import people, sign_in_links, tokens
from ..context import ServicesDep
from .visit import VisitDep, ask_to_sign_in, go_to, page_router, sessions_of, sign_in_page

router = page_router()


def local_path(then: str) -> str:
    return then if re.fullmatch(LOCAL_PATH, then) else "/"


def begin_session(request: Request, token_id: str, then: str) -> Response:
    response = go_to(local_path(then))
    sessions_of(request).begin(request, response, token_id)
    return response


def _let_in(request: Request, caller: Caller, then: str) -> Response:
    caller.require_reader()
    return begin_session(request, caller.token_id, then)


@router.get("/sign-in")
async def sign_in_form(request: Request) -> Response:
    return sign_in_page(request, 200, "", "/")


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
    await visit.change(people.end_session)
    response = go_to("/sign-in")
    sessions_of(visit.request).end(visit.request, response)
    return response
