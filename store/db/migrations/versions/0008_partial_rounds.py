"""Lets a round of a large job read only the slots that may act next."""

from alembic import op

revision = "0008"
down_revision = "0007"

_SCHEMA = """
ALTER TABLE outbox
    ADD bookmark text,
    ADD bookmark_stamp bigint NOT NULL DEFAULT 0,
    ADD reported integer[] NOT NULL DEFAULT '{}';
CREATE INDEX operations_by_slot ON operations (job, index);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
