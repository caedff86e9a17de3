"""Adds moves, backups and restores of volumes, and their use of the disk."""

from alembic import op

revision = "0016"
down_revision = "0015"

_SCHEMA = """
ALTER TABLE jobs ADD backup_fault text NOT NULL DEFAULT '', ADD backup_deadline double precision;
CREATE INDEX jobs_by_backup_deadline ON jobs (backup_deadline) WHERE backup_deadline IS NOT NULL;
CREATE INDEX jobs_with_backup_fault ON jobs (name) WHERE backup_fault != '';
ALTER TABLE operations ADD keeps_data boolean NOT NULL DEFAULT false;
ALTER TABLE cleanups ADD only_if_unused boolean NOT NULL DEFAULT false;
CREATE TABLE volume_work (
    job text,
    id bigint,
    index integer NOT NULL,
    kind text NOT NULL,
    entitlement text NOT NULL,
    host text NOT NULL,
    volume_id bigint NOT NULL DEFAULT 0,
    started_at double precision NOT NULL DEFAULT 0,
    phase_at double precision NOT NULL DEFAULT 0,
    to_host text,
    author text NOT NULL DEFAULT '',
    phase text NOT NULL,
    ready boolean NOT NULL DEFAULT false,
    error text NOT NULL DEFAULT '',
    ended_at double precision,
    action text NOT NULL DEFAULT '',
    serial bigint NOT NULL DEFAULT 0,
    action_began_at double precision NOT NULL DEFAULT 0,
    heard_at double precision NOT NULL DEFAULT 0,
    failures bigint NOT NULL DEFAULT 0,
    retry_at double precision NOT NULL DEFAULT 0,
    bytes bigint NOT NULL DEFAULT 0,
    percent bigint NOT NULL DEFAULT 0,
    passes bigint NOT NULL DEFAULT 0,
    offer jsonb,
    changed_since double precision,
    repository text NOT NULL DEFAULT '',
    snapshot text NOT NULL DEFAULT '',
    volumes text[] NOT NULL DEFAULT '{}',
    consistency text,
    token text NOT NULL DEFAULT gen_random_uuid()::text,
    expired boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job, id)
);
CREATE INDEX volume_work_by_end ON volume_work (job, ended_at);
CREATE INDEX volume_work_open ON volume_work (entitlement) WHERE ended_at IS NULL;
CREATE TABLE volume_use (
    host text,
    job text,
    index integer,
    volume_id bigint,
    name text,
    used bigint NOT NULL DEFAULT 0,
    enforced boolean NOT NULL DEFAULT false,
    too_large boolean NOT NULL DEFAULT false,
    PRIMARY KEY (host, job, index, volume_id, name)
);
CREATE INDEX volume_use_by_slot ON volume_use (job, index);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
