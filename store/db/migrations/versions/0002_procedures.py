"""Gives tables their usual names, and records which workflow carries out each piece of work.

A process of release 0.1.0 fails on the renamed tables, so it cannot act on its older rules.
"""

from alembic import op

revision = "0002"
down_revision = "0001"

_SCHEMA = """
ALTER TABLE wakes RENAME TO outbox;
ALTER INDEX wakes_by_due RENAME TO outbox_by_due;
ALTER TABLE leftovers RENAME TO cleanups;
ALTER INDEX leftovers_by_host RENAME TO cleanups_by_host;
ALTER TABLE holds RENAME TO drain_requests;
ALTER INDEX holds_open RENAME TO drain_requests_open;
ALTER INDEX holds_by_owner RENAME TO drain_requests_by_owner;
ALTER TABLE operations RENAME hold TO drain;
ALTER TABLE operations RENAME spare TO surge_index;
ALTER TABLE loans RENAME hold TO drain;
ALTER INDEX loans_by_hold RENAME TO loans_by_drain;
ALTER TABLE profile_failures RENAME hold TO quarantine;

ALTER TABLE drain_requests
    ADD workflow text NOT NULL DEFAULT '',
    ADD stops_allowed boolean NOT NULL DEFAULT true,
    ADD began_at double precision NOT NULL DEFAULT 0,
    ADD retries bigint NOT NULL DEFAULT 0,
    ADD retry_at double precision NOT NULL DEFAULT 0;
ALTER TABLE loans ADD handoff text NOT NULL DEFAULT '';
CREATE INDEX loans_by_handoff ON loans (handoff);
ALTER TABLE maintenances DROP single_file;
ALTER TABLE maintenance_hosts ADD blocked boolean NOT NULL DEFAULT false;
ALTER TABLE operations ADD failing_since double precision;
ALTER TABLE revisions ADD renewed_by bigint;
ALTER TABLE rollouts ADD fallback_revision bigint;
CREATE TABLE profile_switches (host text PRIMARY KEY, batch text NOT NULL, pool text NOT NULL);
CREATE INDEX profile_switches_by_batch ON profile_switches (batch);
"""

_WORK_IN_FLIGHT = """
UPDATE loans SET handoff = borrower || '/' || id WHERE ended_at IS NULL OR drain IS NOT NULL;
UPDATE drain_requests d SET began_at = extract(epoch FROM now()), workflow = CASE cause
    WHEN 'maintenance' THEN 'maintain-host/' || split_part(owner, '/', 2) || '/' || host
    WHEN 'recall' THEN coalesce(
        (SELECT 'elastic-handoff/' || handoff FROM loans WHERE drain = d.id), '')
    WHEN 'rebalance' THEN owner ELSE '' END
WHERE phase != 'ended';

INSERT INTO outbox (kind, key)
SELECT 'elastic-handoff', handoff FROM loans WHERE handoff != ''
UNION SELECT 'maintain-host', maintenance || '/' || host FROM maintenance_hosts
    WHERE state NOT IN ('waiting', 'done', 'retired', 'cancelled')
UNION SELECT 'maintenance', name FROM maintenances WHERE ended_at IS NULL
ON CONFLICT DO NOTHING;
UPDATE outbox SET due = 0, signalled = false;

-- A rollout has a canary stage only while it has a revision to fall back on.
UPDATE rollouts r SET fallback_revision = coalesce(j.stable_revision, (
    SELECT max(revision) FROM tasks WHERE job = j.name AND revision != j.revision))
FROM jobs j WHERE j.rollout_id = r.id AND r.state != 'succeeded';
UPDATE rollouts r SET promoted = true WHERE is_revert OR state = 'succeeded' OR coalesce((
    SELECT spec #>> '{update,canary}' FROM revisions WHERE (job, number) = (r.job, r.revision)
), '0') ~ '^[0.]+%?$' OR NOT EXISTS (
    SELECT FROM tasks t JOIN revisions own ON (own.job, own.number) = (t.job, t.revision)
    JOIN revisions new ON (new.job, new.number) = (r.job, r.revision)
    WHERE t.job = r.job AND t.has_run AND own.task_version != new.task_version);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
    op.execute(_WORK_IN_FLIGHT)
