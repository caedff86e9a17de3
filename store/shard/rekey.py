"""Encrypts every sealed value again with the new key, a batch at a time.

Each value names its key and every process can read both, so the work can stop anywhere, and the
next step finds what is left.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import SecretStr
from sqlmodel import SQLModel

from ...schemas.access import Caller
from ...schemas.keys import all_keys, fingerprint
from ...schemas.tables.control import Secret
from ...schemas.tables.elastic import MetricSource
from ...schemas.tables.notifications import Destination
from ...schemas.tables.regions import Peer
from ...schemas.views.secrets import Rekeyed
from ..db import Transaction, encryption
from ..directory import metric_sources, peers, subscriptions
from . import secrets

BATCH = 200


@dataclass(frozen=True)
class SealedColumn:
    table: type[SQLModel]
    name: str
    label: Callable[[Any], bytes]
    # Names a row for an operator, from its columns.
    title: str


COLUMNS = (
    SealedColumn(Secret, "sealed", secrets.label, "secret {entitlement}/{name} version {version}"),
    SealedColumn(Peer, "sealed_token", lambda row: peers.label(row.name, row.url), "region {name}"),
    SealedColumn(
        Destination, "sealed_url", lambda row: subscriptions.label(row.name), "destination {name}"
    ),
    SealedColumn(MetricSource, "sealed_url", metric_sources.label, "metric source {name}"),
)


def step(tx: Transaction, caller: Caller, key: SecretStr) -> Rekeyed:
    """Call it after `key_holders.retire_old_key` has committed, until `more` is false."""
    caller.require_admin("change the key")
    # With every store locked at once, no value is being written, or copied between two stores.
    stores = list(tx.each_store(sorted(tx.group.stores)))
    for store in stores:
        encryption.lock(store, shared=False)
    new = encryption.key_in_use(tx, key)
    result = Rekeyed(
        key=fingerprint(new),
        has_old_key=len(all_keys(key)) > 1,
        unavailable=sorted(tx.group.missing),
    )
    for store in stores:
        for column in COLUMNS:
            for done, unreadable in _reseal(store, column, key, new):
                result.encrypted += done
                result.unreadable += unreadable
                if result.encrypted >= BATCH:
                    result.more = True
                    return result
    return result


def _reseal(
    tx: Transaction, column: SealedColumn, keys: SecretStr, new: SecretStr
) -> Iterator[tuple[int, list[str]]]:
    """For each batch: how many values were encrypted again, and those that no key decrypts."""
    table, skipped = column.table.__tablename__, 0
    order = ", ".join(each.name for each in SQLModel.metadata.tables[str(table)].primary_key)
    while rows := tx.select(
        column.table,
        f"SELECT * FROM {table} WHERE NOT starts_with({column.name}, %(prefix)s) "
        f"ORDER BY {order} OFFSET %(skipped)s LIMIT %(batch)s FOR UPDATE",
        prefix=f"{fingerprint(new)}:",
        skipped=skipped,
        batch=BATCH,
    ):
        changed, unreadable = [], []
        for row in rows:
            value = encryption.unseal(keys, column.label(row), getattr(row, column.name))
            if value is None:
                unreadable.append(column.title.format_map(row.model_dump()))
            else:
                setattr(row, column.name, encryption.seal_with(new, column.label(row), value))
                changed.append(row)
        tx.update(column.table, changed)
        skipped += len(unreadable)
        yield len(changed), unreadable
