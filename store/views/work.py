"""What waits and what is under way, across the region. Nothing here counts tasks."""

from ...schemas.access import Caller
from ...schemas.views.work import Work
from ..database import Transaction
from .paging import select

_OWN = "j.entitlement = coalesce(%(team)s, j.entitlement) AND NOT j.gone"

_WAITS = f"""SELECT 'job' AS kind, name, waiting AS reason, waiting_since AS since,
        CASE WHEN paused THEN 'paused' ELSE 'waiting' END AS state
    FROM jobs j WHERE waiting_since IS NOT NULL AND {_OWN}"""

_UNDER_WAY = f"""SELECT 'job' AS kind, j.name, r.started_at AS since, r.updated AS done,
        j.count AS total, 'revision ' || r.revision || ', by ' || r.author AS reason,
        CASE WHEN j.paused THEN 'paused' WHEN r.state != 'running' THEN r.state
            WHEN r.is_revert THEN 'reverting' ELSE 'deploying' END AS state
    FROM rollouts r JOIN jobs j ON j.name = r.job WHERE r.ended_at IS NULL AND {_OWN}"""


def _oldest(tx: Transaction, caller: Caller, query: str, limit: int) -> list[Work]:
    caller.require_reader()
    oldest = f"SELECT *, count(*) OVER () AS of FROM ({query}) work ORDER BY since LIMIT %(limit)s"
    return select(tx, Work, oldest, team=caller.entitlement, limit=limit)


def longest_waits(tx: Transaction, caller: Caller, limit: int) -> list[Work]:
    return _oldest(tx, caller, _WAITS, limit)


def under_way(tx: Transaction, caller: Caller, limit: int) -> list[Work]:
    return _oldest(tx, caller, _UNDER_WAY, limit)
