"""Volumes as jobs and hosts know them, their backups, and the work on them."""

import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

from ...schemas.access import Caller
from ...schemas.errors import BadInput, NotFound
from ...schemas.task import Volume
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.volumes import BackupView, VolumeView, WorkView
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..directory import homes
from ..shard.jobs import require_job
from ..shard.volume_work import IS_BACKUP
from .jobs import BACKUP_FAULT, BACKUP_IS_FAILING

_CURSOR = re.compile(r"([^/]+)/(\d{1,9})/(\d{1,9})", re.ASCII)
Slot = tuple[str, int]

# Each copy of a slot's volumes that the job knows of.
_COPIES = f"""SELECT c.*, j.entitlement, r.spec -> 'volumes' AS volumes,
        {BACKUP_FAULT} AS backup_fault,
        (SELECT max(started_at) FROM volume_work
            WHERE (job, index) = (c.job, c.index) AND {IS_BACKUP}) AS last_backup,
        (SELECT volumes FROM volume_work WHERE (job, index) = (c.job, c.index) AND {IS_BACKUP}
            ORDER BY id DESC LIMIT 1) AS backed_up
    FROM (
        SELECT p.job, p.index, p.host, p.volume_id, '' AS note,
            CASE t.role WHEN 'retired' THEN 'unused' ELSE 'in_use' END AS state
        FROM placements p JOIN tasks t USING (job, index, host) WHERE p.volume_id != 0
        UNION ALL
        SELECT job, index, to_host, id,
            coalesce(nullif(error, ''), kind || ': ' || phase || ', ' || percent || '%%'),
            'incoming'
        FROM volume_work WHERE ended_at IS NULL AND kind != 'backup' AND to_host IS NOT NULL
            AND phase NOT IN ('starting', 'keeping')
        UNION ALL
        SELECT job, index, host, volume_id, coalesce(nullif(error, ''), 'kept after a ' || kind),
            'replaced'
        FROM volume_work WHERE ended_at IS NULL AND phase IN ('starting', 'keeping')
        UNION ALL
        SELECT job, index, host, delete_volume, 'waits for its host to delete it', 'replaced'
        FROM cleanups WHERE delete_volume IS NOT NULL
    ) c JOIN jobs j ON j.name = c.job
    JOIN revisions r ON (r.job, r.number) = (j.name, j.revision)"""
_OF_SLOTS = "(c.job, c.index) IN (SELECT * FROM unnest(%(jobs)s::text[], %(indexes)s::int[]))"


def list_volumes(
    tx: Transaction,
    caller: Caller,
    *,
    job: str | None = None,
    host: str | None = None,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[VolumeView]:
    """By job and task. A cursor is a slot, and how many of its volumes earlier pages had."""
    caller.require_reader()
    if not (cursor := _CURSOR.fullmatch("-/0/0" if after is None else after)):
        raise BadInput("`after` must be the cursor that came with the page before")
    start, shown = (cursor[1], int(cursor[2])), int(cursor[3])
    stores = list(homes.of_team(tx, caller.entitlement))
    slots = _slots(tx, stores, caller, job, host, start, limit + 2)
    found = [each for each in _volumes(tx, stores, caller, slots) if host in (None, each.host)]
    found.sort(key=lambda each: (each.job, each.index, each.name, each.volume_id, each.host))
    if len(found) <= shown + limit:
        return Page(found[shown:])
    following = (found[shown + limit].job, found[shown + limit].index)
    before = sum((each.job, each.index) == following for each in found[: shown + limit])
    return Page(found[shown : shown + limit], f"{following[0]}/{following[1]}/{before}")


def _slots(
    tx: Transaction,
    stores: list[Transaction],
    caller: Caller,
    job: str | None,
    host: str | None,
    start: Slot,
    most: int,
) -> list[Slot]:
    order = 'c.job COLLATE "C", c.index'
    where = Where(f"({order}) >= (%(job)s, %(index)s)", job=start[0], index=start[1], most=most)
    where.given("c.job = {}", job).given("c.host = {}", host)

    def first(store: Transaction, source: str) -> list[Any]:
        query = (
            f"SELECT DISTINCT {order} FROM {source} c WHERE {where} ORDER BY 1, 2 LIMIT %(most)s"
        )
        return store.tuples(query, **where.parameters)

    # A team is not shown what no job has, since nothing says whose that is.
    slots = set() if caller.entitlement else set(first(tx.region, "volume_use"))
    where.given("c.entitlement = {}", caller.entitlement)
    return sorted(slots.union(*(first(store, f"({_COPIES})") for store in stores)))[:most]


def _volumes(
    tx: Transaction, stores: list[Transaction], caller: Caller, slots: Collection[Slot]
) -> Iterator[VolumeView]:
    chosen = {"jobs": [job for job, _ in slots], "indexes": [index for _, index in slots]}
    uses = {
        (use.job, use.index, use.host, use.volume_id, use.name): use
        for use in tx.region.rows(f"SELECT * FROM volume_use c WHERE {_OF_SLOTS}", **chosen)
    }
    copies = {
        (copy.job, copy.index, copy.host, copy.volume_id): copy
        for store in stores
        for copy in store.rows(f"{_COPIES} WHERE {_OF_SLOTS}", **chosen)
    }
    for key, copy in copies.items():
        for name, volume in (copy.volumes or {}).items():
            yield _view(copy, name, Volume.model_validate(volume), uses.pop((*key, name), None))
    # While a shard's database is down, its jobs' volumes would seem to belong to no job.
    for use in () if caller.entitlement or tx.group.missing else uses.values():
        yield VolumeView(**use._asdict(), state="unknown", note="no job has this volume")


def _view(copy: Any, name: str, volume: Volume, use: Any) -> VolumeView:
    view = VolumeView(
        job=copy.job,
        index=copy.index,
        name=name,
        volume_id=copy.volume_id,
        host=copy.host,
        entitlement=copy.entitlement,
        state=copy.state,
        size=volume.size,
        note=copy.note or (copy.backup_fault if volume.backup else ""),
    )
    if use:
        view.used, view.enforced = use.used, use.enforced
        view.excess = max(0, use.used - volume.size) if volume.size else 0
    if copy.state in ("in_use", "unused") and name in (copy.backed_up or ()):
        view.last_backup = datetime.fromtimestamp(copy.last_backup, UTC)
    return view


def failing_backups(tx: Transaction, caller: Caller, limit: int) -> dict[str, str]:
    """What is wrong, for the first jobs that have a failed or overdue backup."""
    caller.require_reader()
    query = f"""SELECT name, {BACKUP_FAULT} FROM jobs j WHERE {BACKUP_IS_FAILING}
        AND entitlement = coalesce(%(team)s, entitlement) ORDER BY name LIMIT %(limit)s"""
    found = [
        row
        for store in homes.of_team(tx, caller.entitlement)
        for row in store.tuples(query, team=caller.entitlement, limit=limit)
    ]
    return dict(sorted(found)[:limit])


def list_backups(
    tx: Transaction,
    caller: Caller,
    job: str,
    *,
    index: int | None = None,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[BackupView]:
    """Newest first."""
    tx = homes.of_job(tx, job)
    require_job(tx, caller, job, even_if_gone=True)
    where = Where(IS_BACKUP).given("job = {}", job).given("index = {}", index)
    query = """SELECT snapshot AS id, id AS number, job, index, host, volumes,
        started_at AS created_at, bytes, consistency, author FROM volume_work w"""
    where.given("w.id < {}", after)
    return select_page(tx, BackupView, query, where, "w.id DESC", limit, lambda each: each.number)


def work_on(tx: Transaction, caller: Caller, job: str, ids: Collection[int]) -> list[WorkView]:
    tx = homes.of_job(tx, job)
    require_job(tx, caller, job, even_if_gone=True)
    found = tx.select(
        WorkView,
        """SELECT w.id, w.job, w.index, w.kind, w.phase, w.host, w.to_host, w.bytes, w.percent,
            w.snapshot AS backup, w.error, w.ready, w.started_at, w.ended_at,
            coalesce(nullif(o.reason, ''), CASE o.state WHEN 'pending' THEN j.gate_reason END, '')
                AS waiting
        FROM volume_work w JOIN jobs j ON (j.name, j.entitlement) = (w.job, w.entitlement)
        LEFT JOIN operations o ON (o.job, o.index) = (w.job, w.index) AND o.outcome IS NULL
            AND w.kind != 'backup' AND w.ended_at IS NULL
        WHERE w.job = %(job)s AND w.id = ANY(%(ids)s::bigint[]) ORDER BY w.id""",
        job=job,
        ids=list(ids),
    )
    if len(found) < len(set(ids)):
        raise NotFound(f"job {job} has no such work on a volume")
    return found
