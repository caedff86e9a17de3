"""Which key each running process has. The old key is retired only once all have the new one."""

from pydantic import SecretStr

from ...schemas.access import Caller
from ...schemas.errors import Conflict
from ...schemas.keys import all_keys, fingerprint
from ...schemas.tables.keys import KeyHolder, RetiredKey
from ..db import Transaction

CHECK_IN_PERIOD = 5.0
_GONE_AFTER = 4 * CHECK_IN_PERIOD


def check_in(tx: Transaction, holder: str, name: str, key: SecretStr) -> None:
    tx.skip_flush_to_disk()
    tx.execute("DELETE FROM key_holders WHERE seen_at < %(gone)s", gone=tx.now - _GONE_AFTER)
    row = KeyHolder(id=holder, name=name, fingerprint=fingerprint(key), seen_at=tx.now)
    tx.upsert(KeyHolder, [row])


def check_out(tx: Transaction, holder: str) -> None:
    tx.delete(KeyHolder, [{"id": holder}])


def retire_old_key(tx: Transaction, caller: Caller, key: SecretStr) -> None:
    """From its commit on, every process encrypts with the new key. Safe to repeat."""
    caller.require_admin("change the key")
    *old, new = map(fingerprint, all_keys(key))
    if others := tx.values(
        "SELECT DISTINCT name FROM key_holders "
        "WHERE fingerprint != %(new)s AND seen_at >= %(gone)s ORDER BY name",
        new=new,
        gone=tx.now - _GONE_AFTER,
    ):
        raise Conflict(
            f"TW_SECRET_KEY is not the same everywhere. These have another than the server that "
            f"answered: {', '.join(others)}. Restart every server and scheduler with the new key "
            f"first. One that was killed counts for another {_GONE_AFTER:g} seconds"
        )
    if not old:
        return
    # The new key may be one that was retired before.
    tx.delete(RetiredKey, [{"fingerprint": new}])
    rows = [{"fingerprint": each} for each in old]
    if tx.insert(RetiredKey, rows, "ON CONFLICT DO NOTHING RETURNING fingerprint"):
        tx.record("key.changed", f"replaced the key {old[0]} with {new}", author=caller.name)
