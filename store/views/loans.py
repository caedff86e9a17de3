"""Loans, and the host-hours that entitlements have had, lent and borrowed."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.pools import HostHours, LoanView
from ..database import Transaction
from .paging import Page, Where, select, select_page

_LOANS = """SELECT id, host, lender, borrower, started_at, ended_at, recalled_at, deadline, reason,
    CASE WHEN hold IS NOT NULL THEN 'recalled' WHEN ended_at IS NULL THEN 'lent' ELSE 'ended' END
        AS state FROM loans"""
_HOURS_ON_LOAN = "coalesce(sum(coalesce(ended_at, %(now)s) - started_at), 0) / 3600"


def list_loans(
    tx: Transaction,
    caller: Caller,
    entitlement: str,
    *,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[LoanView]:
    """Those in which it is the lender or the borrower, the latest first."""
    caller.require_reader(entitlement)
    if not tx.value("SELECT true FROM entitlements WHERE name = %(name)s", name=entitlement):
        raise NotFound(f"there is no entitlement {entitlement}")
    where = Where(party=entitlement).when(True, "%(party)s IN (lender, borrower)")
    where.given("id < {}", after)
    return select_page(tx, LoanView, _LOANS, where, "id DESC", limit, lambda loan: str(loan.id))


def host_hours(tx: Transaction, entitlement: str) -> HostHours:
    return select(
        tx,
        HostHours,
        f"""SELECT coalesce((SELECT (seconds + hosts * (%(now)s - as_of)) / 3600 FROM host_time
            WHERE entitlement = %(name)s), 0) AS held,
        (SELECT {_HOURS_ON_LOAN} FROM loans WHERE lender = %(name)s) AS lent,
        (SELECT {_HOURS_ON_LOAN} FROM loans WHERE borrower = %(name)s) AS borrowed""",
        name=entitlement,
        now=tx.now,
    )[0]
