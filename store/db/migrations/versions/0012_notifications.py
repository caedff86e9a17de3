"""Adds notifications."""

from alembic import op

revision = "0012"
down_revision = "0011"

_SCHEMA = """
CREATE TABLE destinations (
    name text PRIMARY KEY,
    sealed_url text NOT NULL,
    service text NOT NULL DEFAULT '',
    author text NOT NULL DEFAULT '',
    updated_at double precision NOT NULL DEFAULT 0,
    error text NOT NULL DEFAULT '');
CREATE TABLE subscriptions (
    name text PRIMARY KEY,
    entitlement text REFERENCES entitlements (name) ON DELETE CASCADE,
    events text[] NOT NULL DEFAULT '{}',
    destination text NOT NULL,
    author text NOT NULL DEFAULT '',
    read_up_to bigint NOT NULL DEFAULT 0,
    newest bigint NOT NULL DEFAULT 0,
    marked_at double precision NOT NULL DEFAULT 0);
CREATE TABLE deliveries (
    event bigint,
    destination text,
    due double precision,
    tries bigint NOT NULL DEFAULT 0,
    created_at double precision NOT NULL DEFAULT extract(epoch FROM clock_timestamp()),
    PRIMARY KEY (event, destination));
CREATE INDEX deliveries_due ON deliveries (destination, due) WHERE due IS NOT NULL;
CREATE TABLE problems (kind text, name text, PRIMARY KEY (kind, name));
CREATE INDEX attempts_crashing ON attempts (job) WHERE short_runs >= 2 AND state != 'exited';
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
