"""Lets a scheduler try to place the jobs that wait for room, without running their workflows."""

from alembic import op

revision = "0005"
down_revision = "0004"

_SCHEMA = """
ALTER TABLE outbox DROP starved, ADD refused_at double precision, ADD retry_at double precision;
CREATE INDEX outbox_starved ON outbox (refused_at) WHERE refused_at IS NOT NULL;
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
