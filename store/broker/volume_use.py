"""How much of its disk each volume uses, as its host reports."""

from collections.abc import Collection

from ...planning.volumes.sizes import VolumeKey, key_of
from ...schemas.messages.volumes import UsageReport
from ...schemas.tables.volumes import VolumeUse
from ..db import Transaction


def too_large_on(tx: Transaction, host: str) -> set[VolumeKey]:
    tx.lock(f"volumes on {host}")
    query = "SELECT job, index, volume_id, name FROM volume_use WHERE host = %(host)s AND too_large"
    return set(tx.tuples(query, host=host))


def replace(tx: Transaction, report: UsageReport, too_large: Collection[VolumeKey]) -> None:
    tx.execute("DELETE FROM volume_use WHERE host = %(host)s", host=report.host)
    rows = [
        each.model_dump() | {"host": report.host, "too_large": key_of(each) in too_large}
        for each in report.volumes
    ]
    tx.insert(VolumeUse, rows, "ON CONFLICT DO NOTHING")
