"""Keeps the images of init steps and sidecars pinned, and what agents report of them."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.execute("ALTER TABLE revisions ADD other_digests jsonb NOT NULL DEFAULT '{}'")
    op.execute("ALTER TABLE attempts ADD parts jsonb")
