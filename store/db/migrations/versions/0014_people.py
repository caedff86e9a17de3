"""Adds signing in through OpenID Connect."""

from alembic import op

revision = "0014"
down_revision = "0013"

_SCHEMA = """
ALTER TABLE tokens ADD COLUMN subject text;
CREATE TABLE identified_people (
    ticket_hash text PRIMARY KEY,
    person jsonb NOT NULL DEFAULT '{}',
    expires_at double precision NOT NULL DEFAULT 0);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
