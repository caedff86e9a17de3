"""Signing in through OpenID Connect, for a browser or for `tw login`.

`start` sends the browser to the provider, which sends it to `callback`. If the person must choose a
role or confirm a terminal, `confirm` asks them. A cookie carries the attempt from step to step, so
any server can take each one.
"""

import logging
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from pydantic import Field

from ...schemas.base import Message
from ...schemas.errors import BadInput, NotFound, Unauthenticated
from ...schemas.people import Grant, GrantText, Person
from ...schemas.views.common import API_ROOT
from ...schemas.views.sign_in import TERMINAL_FORM, SingleSignOn, terminal_code
from ...store.directory import people
from ..context import Services, ServicesDep
from .rendering import render
from .sessions import is_https
from .sign_in import begin_session, local_path
from .visit import go_to, page_router

if TYPE_CHECKING:
    from ..identity_provider import IdentityProvider

log = logging.getLogger(__name__)

_PREFIX = "/oidc"
router = page_router(_PREFIX)
# Unlike the rest of the API, it needs no token.
api_router = APIRouter(prefix=API_ROOT)


def _random() -> str:
    return secrets.token_hex(32)


class _Attempt(Message):
    """It needs no signature: nothing in it grants a right, and only its own browser has it."""

    state: str = Field(default_factory=lambda: secrets.token_hex(16), pattern="^[0-9a-f]{32}$")
    nonce: str = Field(default_factory=_random, min_length=1)
    verifier: str = Field(default_factory=_random)
    then: str
    terminal: str | None = Field(pattern=TERMINAL_FORM)
    role: GrantText | None
    # Set once the provider has identified the person.
    ticket: str = ""

    def save(self, request: Request, response: Response) -> Response:
        response.set_cookie(
            _cookie(self.state),
            urlsafe_b64encode(self.model_dump_json().encode()).decode(),
            max_age=people.TIME_TO_SIGN_IN,
            path=_PREFIX,
            httponly=True,
            samesite="lax",
            secure=is_https(request),
        )
        return response

    def choices(self, person: Person) -> list[Grant]:
        if self.role is None:
            return person.grants
        person.require(wanted := Grant.parse(self.role))
        return [wanted]


def _cookie(state: str) -> str:
    # Each attempt has its own, so that several tabs can sign in at once.
    return f"tw_oidc_{state}"


async def _attempt(request: Request, state: str = "") -> _Attempt:
    try:
        return _Attempt.model_validate_json(urlsafe_b64decode(request.cookies[_cookie(state)]))
    except (KeyError, ValueError):
        raise Unauthenticated(
            "this sign-in has expired, or began in another browser or at another address: "
            "start again"
        ) from None


_AttemptDep = Annotated[_Attempt, Depends(_attempt)]


def _provider(request: Request) -> "IdentityProvider":
    provider: IdentityProvider | None = request.app.state.identity_provider
    if provider is None:
        raise NotFound("this server has no single sign-on (TW_OIDC_ISSUER): use a token instead")
    return provider


def _redirect_url(request: Request, services: Services) -> str:
    own = f"{'https' if is_https(request) else 'http'}://{request.url.netloc}"
    return f"{services.settings.public_url.rstrip('/') or own}{_PREFIX}/callback"


@api_router.get("/single-sign-on")
async def describe(request: Request, services: ServicesDep) -> SingleSignOn:
    """Tells `tw login` that there is single sign-on, and where a browser begins it."""
    _provider(request)
    return SingleSignOn(url=f"{services.settings.public_url.rstrip('/')}{_PREFIX}/start")


@router.get("/start")
async def start(
    request: Request,
    services: ServicesDep,
    then: str = "/",
    terminal: Annotated[str | None, Query(pattern=TERMINAL_FORM)] = None,
    role: GrantText | None = None,
) -> Response:
    attempt = _Attempt(then=local_path(then), terminal=terminal, role=role)
    address = await _provider(request).address(
        _redirect_url(request, services), attempt.state, attempt.nonce, attempt.verifier
    )
    return attempt.save(request, go_to(address))


@router.get("/callback")
async def callback(
    request: Request,
    services: ServicesDep,
    state: str = "",
    code: str = "",
    error: str = "",
    error_description: str = "",
) -> Response:
    if error or not code:
        # Anyone can make a link to this page, so it shows only an error's code and no free text.
        log.warning("the provider refused a sign-in: %.100r, %.300r", error, error_description)
        cause = error if re.fullmatch("[a-z_]{1,40}", error) else "it sent no code"
        raise Unauthenticated(f"the provider did not sign you in: {cause}")
    attempt = await _attempt(request, state)
    person = await _provider(request).identify(
        _redirect_url(request, services), code, attempt.nonce, attempt.verifier
    )
    first, *others = attempt.choices(person)
    attempt.ticket = await services.run(people.remember, person)
    if others or attempt.terminal:
        return attempt.save(request, go_to(f"{_PREFIX}/confirm?state={attempt.state}"))
    return await _finish(request, services, attempt, first)


@router.get("/confirm")
async def ask(request: Request, services: ServicesDep, attempt: _AttemptDep) -> Response:
    return await _form(request, services, attempt)


@router.post("/confirm")
async def confirm(
    request: Request,
    services: ServicesDep,
    attempt: _AttemptDep,
    role: Annotated[GrantText, Form()],
    code: Annotated[str, Form()] = "",
) -> Response:
    # The code must be typed, so that one click on a link from someone else gives nothing away.
    typed = "".join(filter(str.isalnum, code)).upper()
    if attempt.terminal and typed != terminal_code(attempt.terminal).replace("-", ""):
        return await _form(request, services, attempt, role, "that is not the terminal's code")
    return await _finish(request, services, attempt, Grant.parse(role))


async def _form(
    request: Request, services: Services, attempt: _Attempt, chosen: str = "", problem: str = ""
) -> Response:
    person = await services.run(people.recall, attempt.ticket)
    choices = attempt.choices(person)
    return render(
        request,
        "sign_in_as",
        BadInput.status if problem else 200,
        name=person.name,
        choices=choices,
        chosen=chosen or str(choices[0]),
        for_terminal=bool(attempt.terminal),
        problem=problem,
    )


async def _finish(
    request: Request, services: Services, attempt: _Attempt, grant: Grant
) -> Response:
    lifetime = services.settings.oidc_lifetime
    token_id = await services.run(people.sign_in, attempt.ticket, grant, lifetime, attempt.terminal)
    response = (
        render(request, "terminal_signed_in")
        if attempt.terminal
        else begin_session(request, token_id, attempt.then)
    )
    response.delete_cookie(_cookie(attempt.state), path=_PREFIX)
    return response
