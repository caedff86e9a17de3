"""Loans, and the host-hours that entitlements have had, lent and borrowed."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.pools import HostHours, LoanView
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..directory import recovery

_LOANS = """SELECT id, host, lender, borrower, started_at, ended_at, recalled_at, deadline, reason,
    CASE WHEN drain IS NOT NULL THEN 'recalled' WHEN ended_at IS NULL THEN 'lent' ELSE 'ended' END
        AS state FROM loans"""
_ON_LOAN = "coalesce(sum(coalesce(ended_at, %(now)s) - started_at), 0)"


def list_loans(
    tx: Transaction,
    caller: Caller,
    entitlement: str,
    *,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[LoanView]:
    """The loans in which the entitlement is the lender or the borrower, newest first."""
    caller.require_reader(entitlement)
    if not tx.value("SELECT true FROM entitlements WHERE name = %(name)s", name=entitlement):
        raise NotFound(f"there is no entitlement {entitlement}")
    where = Where(party=entitlement).when(True, "%(party)s IN (lender, borrower)")
    where.given("id < {}", after)
    page = select_page(tx, LoanView, _LOANS, where, "id DESC", limit, lambda loan: str(loan.id))
    if why := recovery.why_fleet_is_blocked(tx):
        for loan in page.items:
            loan.reason += f"; {why}" if loan.state == "recalled" else ""
    return page


def host_hours(tx: Transaction, entitlement: str) -> HostHours:
    return tx.select(
        HostHours,
        f"""SELECT coalesce(sum(seconds + hosts * (%(now)s - as_of)), 0) / 3600 AS held,
        (coalesce(sum(lent), 0) + (SELECT {_ON_LOAN} FROM loans WHERE lender = %(name)s))
            / 3600 AS lent,
        (coalesce(sum(borrowed), 0) + (SELECT {_ON_LOAN} FROM loans WHERE borrower = %(name)s))
            / 3600 AS borrowed FROM host_time WHERE entitlement = %(name)s""",
        name=entitlement,
        now=tx.now,
    )[0]
