"""Records where a host's facts come from, its true size, and what a task's status needs."""

import sqlalchemy
from alembic import op

from opentwine.schemas.pool import huge_page_bytes

revision = "0006"
down_revision = "0005"

_SCHEMA = """
ALTER TABLE hosts
    ADD gpus bigint NOT NULL DEFAULT 0,
    ADD huge_pages bigint NOT NULL DEFAULT 0,
    ADD imported text[] NOT NULL DEFAULT '{}',
    ADD reported jsonb NOT NULL DEFAULT '{}',
    ADD lost_labels text[] NOT NULL DEFAULT '{}';
ALTER TABLE tasks
    ADD address text NOT NULL DEFAULT '',
    ADD host_error text NOT NULL DEFAULT '',
    ADD refused_since double precision;
ALTER TABLE attempts
    ADD run_started_at double precision,
    ADD last_run_seconds double precision,
    ADD short_runs bigint NOT NULL DEFAULT 0,
    ADD cannot_start boolean NOT NULL DEFAULT false;
ALTER TABLE operations ADD why text NOT NULL DEFAULT '';
ALTER TABLE rollouts ADD failed_task integer;
ALTER TABLE outbox ADD fault text NOT NULL DEFAULT '';

UPDATE hosts SET gpus = cardinality(gpus_used) WHERE gpus_used != '{}';
UPDATE tasks SET address = place ->> 'address' WHERE attached AND place ->> 'host' = host;
UPDATE attempts SET run_started_at = CASE restarts WHEN 0 THEN started_at ELSE changed_at END
WHERE state != 'exited';
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
    connection = op.get_bind()
    query = "SELECT name, version, spec -> 'hugepages' FROM profiles WHERE spec ? 'hugepages'"
    for name, version, pages in connection.execute(sqlalchemy.text(query)).all():
        connection.execute(
            sqlalchemy.text(
                "UPDATE hosts SET huge_pages = least(:size, memory) "
                "WHERE profile = :name AND profile_version = :version"
            ),
            {"size": huge_page_bytes(pages), "name": name, "version": version},
        )
