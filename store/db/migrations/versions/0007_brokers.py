"""Brokers keep hosts' heartbeats and usage in memory, and write only what changes."""

from alembic import op

revision = "0007"
down_revision = "0006"

_SCHEMA = """
CREATE TABLE brokers (
    id text PRIMARY KEY,
    url text NOT NULL DEFAULT '',
    datacenter text NOT NULL DEFAULT '',
    renewals bigint NOT NULL DEFAULT 0,
    renewed_at double precision NOT NULL DEFAULT 0,
    heard_since double precision NOT NULL DEFAULT 0);
DROP TABLE health_checks;
ALTER TABLE beats DROP datacenter, DROP usage,
    ADD broker text,
    ADD excused_until double precision NOT NULL DEFAULT 0;
CREATE INDEX beats_by_broker ON beats (broker);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
