"""What the API's routes share: parameter types, consistent reads and paging."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, Concatenate, TypeVar

from fastapi import Body, Depends, Path, Query, Request, Response

from ...formats.documents import Document, parse_document
from ...schemas.access import Caller
from ...schemas.errors import BadInput
from ...schemas.units import Name
from ...schemas.views.common import MAX_PAGE, MISSING_HEADER, NEXT_HEADER
from ...store.db import Transaction
from ...store.db.database import Arguments, Result
from ...store.db.paging import Item, Page, take_snapshot
from ..context import CallerDep, Services, ServicesDep

NamePath = Annotated[Name, Path(examples=["web"])]
IdPath = Annotated[int, Path(ge=0, lt=2**63)]
IndexPath = Annotated[int, Path(ge=0, lt=2**31)]

_AFTER = f"The `{NEXT_HEADER}` header of the page before."
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
AfterName = Annotated[str | None, Query(description=_AFTER)]
AfterNumber = Annotated[int | None, Query(ge=0, lt=2**63, description=_AFTER)]

# The `responses` of a route that returns a page.
PAGED: dict[int | str, dict[str, Any]] = {
    200: {
        "headers": {
            NEXT_HEADER: {
                "description": "Sent if there are more pages. Pass it as `after`.",
                "schema": {"type": "string"},
            }
        }
    }
}


_Spec = TypeVar("_Spec", bound=Document)
DocumentBody = Annotated[dict[str, Any], Body(examples=[{"name": "shop"}])]


async def parse_as(model: type[_Spec], document: dict[str, Any]) -> _Spec:
    """The document's `kind` may be left out."""
    kind = model.model_fields["kind"].default
    spec = await asyncio.to_thread(parse_document, {"kind": kind} | document)
    if not isinstance(spec, model):
        raise BadInput(f"kind: must be {kind} here, not {spec.kind}")
    return spec


async def admit(request: Request, caller: CallerDep) -> None:
    """Runs before every route. Hosts have routes of their own."""
    caller.require_reader()
    for name, value in (*request.path_params.items(), *request.query_params.multi_items()):
        if "\0" in value:
            raise BadInput(f"{name} may not contain a NUL byte")
    if {"dry_run", "dry-run"} & request.query_params.keys():
        # An unknown parameter is otherwise ignored, and the command would be carried out.
        raise BadInput("there is no such parameter: for a dry run, put /dry-run before the path")


class Session:
    """Runs store functions of the form `(tx, caller, ...)` as the request's caller."""

    def __init__(self, services: Services, caller: Caller, response: Response) -> None:
        self.services = services
        self.caller = caller
        self._response = response
        # The shards that the reads so far have left out.
        self.missing: set[str] = set()

    async def change(
        self,
        work: Callable[Concatenate[Transaction, Caller, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        return await self.services.run(lambda tx: work(tx, self.caller, *arguments, **keywords))

    async def read(
        self,
        view: Callable[Concatenate[Transaction, Caller, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        def in_snapshot(tx: Transaction) -> Result:
            take_snapshot(tx)
            result = view(tx, self.caller, *arguments, **keywords)
            self.missing |= tx.group.missing
            return result

        result = await self.services.run(in_snapshot)
        if self.missing:
            self._response.headers[MISSING_HEADER] = ", ".join(sorted(self.missing))
        return result

    async def page(
        self,
        view: Callable[Concatenate[Transaction, Caller, Arguments], Page[Item]],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Item]:
        page = await self.read(view, *arguments, **keywords)
        if page.next is not None:
            self._response.headers[NEXT_HEADER] = page.next
        return page.items


async def _session(services: ServicesDep, caller: CallerDep, response: Response) -> Session:
    # This function exists because FastAPI would run a class dependency in a thread.
    return Session(services, caller, response)


SessionDep = Annotated[Session, Depends(_session)]
