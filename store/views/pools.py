"""Entitlements and profiles."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.pools import EntitlementStatus, EntitlementView, ProfileStatus, ProfileView
from ..broker import profiles
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from . import loans, switches
from .jobs import WAITS, count_jobs

_LATEST_LOANS = 20
_ENTITLEMENT = """name, pool, shard, hosts_used, cpu_used, memory_used,
    spec ->> 'profile' AS profile, coalesce(spec -> 'quota', '{}') AS quota,
    coalesce((spec ->> 'opportunistic')::boolean, false) AS opportunistic, 0 AS jobs"""
_ENTITLEMENT_STATUS = f"""SELECT {_ENTITLEMENT}, spec,
    CASE WHEN spec ? 'lend' THEN (SELECT count(*) FROM hosts
        WHERE owner = e.name AND offered AND lent_to IS NULL) ELSE 0 END AS hosts_offered,
    (SELECT count(*) FROM hosts WHERE owner = e.name AND lent_to IS NOT NULL) AS hosts_lent,
    (SELECT count(*) FROM hosts WHERE lent_to = e.name) AS hosts_borrowed,
    0 AS jobs_waiting
    FROM entitlements e WHERE name = %(name)s"""
_PROFILE = """name, version, spec, ARRAY(SELECT name FROM entitlements
    WHERE spec ->> 'profile' = p.name AND name = coalesce(%(team)s, name) ORDER BY name)
    AS entitlements"""
_PROFILE_STATUS = f"""SELECT {_PROFILE}, applied.* FROM profiles p, LATERAL (
    SELECT count(*) AS hosts, count(*) FILTER (WHERE profile_version < p.version) AS hosts_outdated
    FROM hosts WHERE profile = p.name) applied WHERE name = %(name)s"""


def list_entitlements(
    tx: Transaction, caller: Caller, *, after: str | None = None, limit: int = DEFAULT_PAGE
) -> Page[EntitlementView]:
    caller.require_reader()
    where = Where().given("name = {}", caller.entitlement).given("name > {}", after)
    query = f"SELECT {_ENTITLEMENT} FROM entitlements e"
    page = select_page(tx, EntitlementView, query, where, "name", limit, lambda each: each.name)
    counts = count_jobs(tx, [each.name for each in page.items])
    for each in page.items:
        each.jobs = counts[each.name]
    return page


def entitlement_status(tx: Transaction, caller: Caller, name: str) -> EntitlementStatus:
    caller.require_reader(name)
    for entitlement in tx.select(EntitlementStatus, _ENTITLEMENT_STATUS, name=name):
        entitlement.jobs = count_jobs(tx, [name])[name]
        entitlement.jobs_waiting = count_jobs(tx, [name], WAITS)[name]
        entitlement.switching = switches.of_pool(tx, entitlement.pool)
        entitlement.host_hours = loans.host_hours(tx, name)
        entitlement.loans = loans.list_loans(tx, caller, name, limit=_LATEST_LOANS).items
        return entitlement
    raise NotFound(f"there is no entitlement {name}")


def list_profiles(
    tx: Transaction, caller: Caller, *, after: str | None = None, limit: int = DEFAULT_PAGE
) -> Page[ProfileView]:
    caller.require_reader()
    where = Where(team=caller.entitlement).given("name > {}", after)
    query = f"SELECT {_PROFILE} FROM profiles p"
    return select_page(tx, ProfileView, query, where, "name", limit, lambda each: each.name)


def profile_status(tx: Transaction, caller: Caller, name: str) -> ProfileStatus:
    caller.require_reader()
    for profile in tx.select(ProfileStatus, _PROFILE_STATUS, name=name, team=caller.entitlement):
        failures = profiles.failures_of(tx, name)
        profile.failures, profile.halted = dict(failures.hosts), failures.halted
        return profile
    raise NotFound(f"there is no profile {name}")
