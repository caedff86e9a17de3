"""What every page's handler gets: the viewer, reads with their rights, and error pages."""

import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from http import HTTPStatus
from inspect import isawaitable
from typing import Annotated, Any, Concatenate

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from ...schemas.access import Caller
from ...schemas.errors import BadInput, Refusal, Unauthenticated
from ...schemas.plan import DryRun
from ...store.db import Transaction
from ...store.db.database import Arguments, Result
from ...store.directory import tokens
from ..api.common import Session, admit
from ..context import Services, ServicesDep
from ..errors import describe_problems
from .forms import PREVIEW, FormAgain, problem_of
from .rendering import SECURITY_HEADERS, render
from .sessions import Sessions, SignedIn, require_same_origin
from .tallies import Counted, Tallies

log = logging.getLogger(__name__)

PAGE_SIZE = 50
After = Annotated[int | None, Query(ge=0, lt=2**63)]
_LONGEST_FORM = 64 * 1024


class Visit(Session):
    def __init__(
        self, request: Request, services: Services, caller: Caller, session: SignedIn
    ) -> None:
        super().__init__(services, caller, Response())
        self.request = request
        self._proof = sessions_of(request).form_proof(session)

    async def tally(
        self,
        view: Callable[Concatenate[Transaction, Caller, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Counted[Result]:
        """`read`, for a view whose cost grows with the fleet. The result may be seconds old."""
        return await self._kept(self.request.app.state.sums, view, arguments, keywords)

    async def tally_live(
        self, read: Callable[..., Awaitable[Result]], *arguments: Hashable
    ) -> Counted[Result]:
        """`tally`, for one of `api.live`, which ask the brokers as well."""
        sums: Tallies = self.request.app.state.sums
        key = (read, self.caller.entitlement, arguments)
        return await sums.get(key, lambda: read(self, *arguments))

    async def listing(
        self,
        view: Callable[Concatenate[Transaction, Caller, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Counted[Result]:
        """`read`, for one page of a list. The result is cached only if the query is slow."""
        return await self._kept(self.request.app.state.lists, view, arguments, keywords)

    async def _kept(
        self,
        tallies: Tallies,
        view: Callable[..., Result],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Counted[Result]:
        key = (view, self.caller.entitlement, arguments, tuple(keywords.items()))
        return await tallies.get(key, lambda: self.read(view, *arguments, **keywords))

    async def try_out(
        self,
        dry_run: Callable[Concatenate[Transaction, Caller, Arguments], DryRun],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> DryRun | None:
        """None if what was entered is wrong. `confirm` then shows why."""
        try:
            return await self.change(dry_run, *arguments, **keywords)
        except BadInput as error:
            self.request.state.problem = str(error)
            return None

    def confirm(self, **values: Any) -> HTMLResponse:
        problem = problem_of(self.request)
        page = self.show("confirm", problem=problem, **values)
        page.status_code = BadInput.status if problem else HTTPStatus.OK
        return page

    def show(self, template: str, /, **values: Any) -> HTMLResponse:
        caller = self.caller
        return render(
            self.request,
            template,
            viewer=caller,
            runs_fleet=caller.role in ("admin", "operator") and not caller.entitlement,
            proof=self._proof,
            missing_shards=sorted(self.missing),
            region=self.services.settings.region,
            **values,
        )


def sessions_of(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


def go_to(address: str) -> RedirectResponse:
    return RedirectResponse(address, HTTPStatus.SEE_OTHER)


async def _visit(request: Request, services: ServicesDep) -> Visit:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        caller = await services.authenticate(bearer)
        session = SignedIn(caller.token_id, "")
    elif found := sessions_of(request).find(request):
        session, caller = found, await services.run(tokens.caller_by_id, found.token_id)
    else:
        raise Unauthenticated
    await admit(request, caller)
    if request.method == "POST":
        sessions_of(request).require_proof(session, (await request.form()).get("proof"))
    request.state.visit = visit = Visit(request, services, caller, session)
    return visit


VisitDep = Annotated[Visit, Depends(_visit)]


def sign_in_page(request: Request, status: int, problem: str, then: str) -> HTMLResponse:
    settings = request.app.state.services.settings
    start = f"{settings.public_url.rstrip('/')}/oidc/start" if settings.oidc_issuer else None
    return render(request, "sign_in", status, problem=problem, then=then, single_sign_on=start)


def ask_to_sign_in(request: Request, problem: str, then: str) -> HTMLResponse:
    page = sign_in_page(request, HTTPStatus.UNAUTHORIZED, problem, then)
    # HX-Refresh makes a live page whose session has ended reload, and so show this form.
    page.headers.update({"WWW-Authenticate": "Bearer", "HX-Refresh": "true"})
    return page


def _error_page(request: Request, status: int, message: str) -> HTMLResponse:
    values = {"title": HTTPStatus(status).phrase, "message": message, "status": status}
    visit: Visit | None = getattr(request.state, "visit", None)
    page = visit.show("error", **values) if visit else render(request, "error", **values)
    page.status_code = status
    return page


async def _after_mistake(request: Request, problem: str) -> Response:
    # A visit means that the form was let in, and came from a page of this session.
    if request.method == "POST" and hasattr(request.state, "visit"):
        return FormAgain(await request.form(), problem)
    return _error_page(request, BadInput.status, problem)


async def _admit_form(request: Request) -> None:
    """Checks origin and size before the body is read, since the sender may not be signed in."""
    require_same_origin(request)
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _LONGEST_FORM:
        raise BadInput(f"a form must state its length, of at most {_LONGEST_FORM} bytes")
    if any("\0" in str(value) for _, value in (await request.form()).multi_items()):
        raise BadInput("a form may not contain a NUL byte")


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_page(request: Request) -> Response:
            try:
                if request.method == "POST":
                    await _admit_form(request)
                    if PREVIEW in (form := await request.form()):
                        return FormAgain(form)
                response = await handle(request)
            except Unauthenticated as error:
                wanted = f"{request.url.path}?{request.url.query}".removesuffix("?")
                # A step of signing in is no page to return to.
                is_page = request.method == "GET" and not wanted.startswith("/oidc")
                then = wanted if is_page else "/"
                response = ask_to_sign_in(request, str(error), then)
            except BadInput as error:
                response = await _after_mistake(request, str(error))
            except Refusal as refusal:
                response = _error_page(request, refusal.status, str(refusal))
            except RequestValidationError as error:
                response = await _after_mistake(request, describe_problems(error.errors()))
            except HTTPException as error:
                response = _error_page(request, error.status_code, error.detail)
            except Exception:
                log.exception("the page %s failed", self.path)
                response = _error_page(request, 500, "the server failed; its log has the details")
            response.headers.update(SECURITY_HEADERS)
            return response

        return as_page


def page_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_PageRoute)


def show_missing_pages(app: FastAPI) -> None:
    """A browser gets a page for an unknown address. Programs still get the API's error."""
    as_json = app.exception_handlers[HTTPException]

    @app.exception_handler(HTTPStatus.NOT_FOUND.value)
    async def missing(request: Request, error: HTTPException) -> Any:
        wants_page = "text/html" in request.headers.get("accept", "")
        if not wants_page or request.url.path.startswith("/api/"):
            answer = as_json(request, error)
            return await answer if isawaitable(answer) else answer
        page = _error_page(request, error.status_code, "there is no page at this address")
        page.headers.update(SECURITY_HEADERS)
        return page
