"""Adds what keeps a reused name from inheriting, and one host's reports from blocking others."""

from alembic import op

revision = "0015"
down_revision = "0014"

_SCHEMA = """
ALTER TABLE entitlements ADD created_at double precision NOT NULL DEFAULT 0;
ALTER TABLE entitlements ALTER created_at SET DEFAULT extract(epoch FROM clock_timestamp());
UPDATE entitlements e SET created_at = deleted.at FROM (
    SELECT message, max(at) AS at FROM events WHERE kind = 'entitlement.deleted' GROUP BY 1) deleted
WHERE deleted.message = 'deleted entitlement ' || e.name;
ALTER TABLE strays ADD after_restore boolean NOT NULL DEFAULT false;
UPDATE strays SET after_restore = true;
ALTER TABLE beats ADD ahead_at double precision;
CREATE INDEX beats_ahead ON beats (ahead_at) WHERE ahead_at IS NOT NULL;
UPDATE hosts SET imported = '{}' WHERE state = 'retired';
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
