"""Filters and keyset paging. A late page costs no more than the first."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from .transaction import Transaction

MOST_COUNTED = 10_000

Item = TypeVar("Item")
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: list[Item]
    # Pass this as `after` to get the next page. None on the last page.
    next: str | None = None
    # How many items all the pages have, if that was asked for. See `count_rows`.
    total: int | None = None


class Where:
    """Conditions that must all hold. Values are always sent as parameters."""

    def __init__(self, *conditions: str, **parameters: Any) -> None:
        self._conditions = list(conditions)
        self.parameters = parameters

    def given(self, condition: str, value: Any) -> "Where":
        """Adds a condition in which `{}` stands for the value, unless the value is None."""
        if value is not None:
            name = f"value_{len(self.parameters)}"
            self._conditions.append(condition.replace("{}", f"%({name})s"))
            self.parameters[name] = value
        return self

    def containing(self, column: str, text: str | None) -> "Where":
        """For a search, in which letter case does not matter."""
        return self.given(f"strpos(lower({column}), lower({{}})) > 0", text)

    def when(self, wanted: object, condition: str) -> "Where":
        if wanted:
            self._conditions.append(condition)
        return self

    def __str__(self) -> str:
        return " AND ".join(f"({condition})" for condition in self._conditions) or "true"


def take_snapshot(tx: Transaction) -> None:
    """Makes every read see the same snapshot. It must be the transaction's first statement."""
    statement = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
    tx.group.preamble.append(statement)
    tx.execute(statement)


def count_rows(tx: Transaction, query: str, where: Where) -> int:
    """`query` ends with its FROM clause. It stops counting just past `MOST_COUNTED`."""
    sql = f"SELECT count(*) FROM ({query} WHERE {where} LIMIT {MOST_COUNTED + 1}) matching"
    return int(tx.value(sql, **where.parameters))


def select_page(
    tx: Transaction,
    model: type[Model],
    query: str,
    where: Where,
    order: str,
    limit: int | None,
    cursor: Callable[[Model], object],
    total: int | None = None,
) -> Page[Model]:
    """`query` ends with its FROM clause. A limit of None gives all rows."""
    items = tx.select(
        model,
        f"{query} WHERE {where} ORDER BY {order} LIMIT %(limit)s",
        limit=None if limit is None else limit + 1,
        **where.parameters,
    )
    if limit is None or len(items) <= limit:
        return Page(items, total=total)
    return Page(items[:limit], str(cursor(items[limit - 1])), total)


def merge_pages(
    tx: Transaction,
    pages: Sequence[Page[Item]],
    key: Callable[[Item], tuple[object, ...]],
    limit: int | None,
    *,
    descending: bool = False,
) -> Page[Item]:
    """Joins several stores' pages. An item's cursor is the parts of its key, joined by `/`."""
    if len(pages) == 1:
        return pages[0]
    # A job is in two stores for a moment while it is moved.
    items = list({key(item): item for page in pages for item in page.items}.values())
    # PostgreSQL sorts them, because its order of text is the one that the cursor follows.
    order = tx.values(
        "SELECT ordinality - 1 FROM jsonb_array_elements(%(keys)s::jsonb) WITH ORDINALITY "
        f"ORDER BY value{' DESC' * descending}",
        keys=json.dumps([key(item) for item in items]),
    )
    shown = [items[at] for at in order[:limit]]
    has_more = len(shown) < len(items) or any(page.next for page in pages)
    totals = [page.total for page in pages if page.total is not None]
    cursor = "/".join(map(str, key(shown[-1]))) if has_more else None
    return Page(shown, cursor, sum(totals) if totals else None)
