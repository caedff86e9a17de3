"""Lets a job have a rollout that waits for other jobs."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute("ALTER TABLE jobs ADD queued_id bigint")
