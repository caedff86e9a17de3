"""Adds when a host last left a broker that had stopped renewing its lease."""

from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.execute("ALTER TABLE brokers ADD last_left_at double precision NOT NULL DEFAULT 0")
