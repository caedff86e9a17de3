"""Adds what `tw secret rekey` needs, and a place for metric sources' encrypted passwords.

A migration has no key, so the first server to start encrypts the passwords that are there.
"""

from alembic import op

revision = "0013"
down_revision = "0012"

_SCHEMA = """
CREATE TABLE retired_keys (fingerprint text PRIMARY KEY);
CREATE TABLE key_holders (
    id text PRIMARY KEY,
    name text NOT NULL,
    fingerprint text NOT NULL,
    seen_at double precision NOT NULL DEFAULT 0);
ALTER TABLE metric_sources ADD COLUMN sealed_url text;
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
