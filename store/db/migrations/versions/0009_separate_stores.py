"""Lets a shard keep its jobs in a database of its own."""

from alembic import op

revision = "0009"
down_revision = "0008"

_SCHEMA = """
ALTER TABLE entitlements
    ADD store text NOT NULL DEFAULT '', ADD moving_from text, ADD moving_to text;
CREATE TABLE job_homes (name text PRIMARY KEY, store text NOT NULL);
CREATE TABLE forwarded_events (store text PRIMARY KEY, marks bigint[] NOT NULL DEFAULT '{}');
CREATE TABLE host_shares (
    host text,
    store text,
    epoch bigint NOT NULL DEFAULT 0,
    acknowledged bigint NOT NULL DEFAULT -1,
    cpu bigint NOT NULL DEFAULT 0,
    memory bigint NOT NULL DEFAULT 0,
    disk bigint NOT NULL DEFAULT 0,
    gpu_shares integer[] NOT NULL DEFAULT '{}',
    ports integer[] NOT NULL DEFAULT '{}',
    tenants bigint NOT NULL DEFAULT 0,
    pool text,
    placements bigint NOT NULL DEFAULT 0,
    cleanups boolean NOT NULL DEFAULT false,
    old_tasks boolean NOT NULL DEFAULT false,
    strays boolean NOT NULL DEFAULT false,
    tenants_remain boolean NOT NULL DEFAULT false,
    PRIMARY KEY (host, store)
);
CREATE INDEX host_shares_due ON host_shares (store) WHERE epoch != acknowledged;
CREATE INDEX host_shares_with_strays ON host_shares (host) WHERE strays;

-- An epoch follows the clock, so that it still rises after the database has been restored.
CREATE FUNCTION raise_epochs(names text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    concerned text;
BEGIN
    FOR concerned IN WITH raised AS (
        UPDATE host_shares
        SET epoch = greatest(epoch + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint)
        WHERE host = ANY(names) AND store != '' RETURNING store) SELECT DISTINCT store FROM raised
    LOOP
        PERFORM pg_notify('opentwine_outbox', concerned);
    END LOOP;
END $$;

CREATE FUNCTION raise_epochs_of_written() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM host_shares) THEN
        RETURN NULL;
    ELSIF TG_TABLE_NAME = 'hosts' THEN
        PERFORM raise_epochs(ARRAY(SELECT name FROM written));
    ELSE
        PERFORM raise_epochs(ARRAY(SELECT host FROM written));
    END IF;
    RETURN NULL;
END $$;
"""
_TRIGGER = """CREATE TRIGGER raise_epochs_on_{change} AFTER {change} ON {table}
REFERENCING NEW TABLE AS written FOR EACH STATEMENT EXECUTE FUNCTION raise_epochs_of_written()"""


def upgrade() -> None:
    op.execute(_SCHEMA)
    op.execute(_TRIGGER.format(table="hosts", change="update"))
    for table in ("beats", "drain_requests"):
        for change in ("insert", "update"):
            op.execute(_TRIGGER.format(table=table, change=change))
