"""Records which files a running task uses, and which jobs list another's healthy tasks."""

from alembic import op

revision = "0011"
down_revision = "0010"

_SCHEMA = """
ALTER TABLE jobs
    ADD watches text[] NOT NULL DEFAULT '{}',
    ADD endpoints_told text NOT NULL DEFAULT '';
CREATE TABLE watches (watched text, client text, PRIMARY KEY (watched, client));
ALTER TABLE tasks
    ADD reloaded bigint NOT NULL DEFAULT 0,
    ADD unlisted_at double precision;
ALTER TABLE attempts
    ADD received jsonb NOT NULL DEFAULT '{}',
    ADD loaded jsonb NOT NULL DEFAULT '{}',
    ADD reload_error text NOT NULL DEFAULT '';
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
