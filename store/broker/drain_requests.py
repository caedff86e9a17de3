"""Writes drain requests, and tells the jobs on their hosts."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ...planning import drains
from ...planning.records import DrainRequest
from ...schemas.tables import fleet
from ..db import Transaction, as_row
from . import host_state


def lock(tx: Transaction) -> None:
    """Take it before any row lock. Drains share budgets, so they are checked one at a time."""
    tx.lock("drains")


def of_owner(tx: Transaction, owner: str, hosts: Collection[str]) -> dict[str, DrainRequest]:
    found = host_state.open_requests(tx, hosts)
    return {host: request for host, request in found if request.owner == owner}


def put(tx: Transaction, owner: str, wanted: Mapping[str, DrainRequest | None]) -> dict[str, int]:
    """Sets the owner's request for each host, or ends it for None. Returns the requests' ids."""
    if not wanted:
        return {}
    host_state.lock(tx, wanted)
    present = of_owner(tx, owner, wanted)
    ended, changed, added, touched = [], [], [], []
    for host, request in wanted.items():
        before = present.get(host)
        if before and request and not drains.needs_new_id(before, request):
            request = replace(request, id=before.id)
            if request != before:
                changed.append((before, request))
            # A new note alone does not concern the jobs.
            if replace(request, note=before.note) != before:
                touched.append(host)
            continue
        if before:
            ended.append({"id": before.id, "phase": "ended", "ends_at": tx.now})
        if request:
            row = as_row(request) | {"host": host}
            added.append({name: value for name, value in row.items() if name != "id"})
        touched += [host] if before or request else []
    tx.update(fleet.DrainRequest, ended)
    tx.write(fleet.DrainRequest, changed)
    ids = dict(tx.insert(fleet.DrainRequest, added, "RETURNING host, id"))
    if touched:
        host_state.refresh_closed(tx, touched)
        host_state.signal_jobs(tx, touched)
        host_state.signal_system_jobs(tx)
    return {host: request.id for host, request in present.items() if wanted[host]} | ids


def end(tx: Transaction, owner: str, hosts: Collection[str]) -> None:
    put(tx, owner, dict.fromkeys(hosts))


def with_notice(tx: Transaction, most: int) -> list[str]:
    return tx.values(
        "SELECT host FROM drain_requests WHERE phase = 'notice' LIMIT %(most)s", most=most
    )
