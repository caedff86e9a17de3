"""Records which features each host's agent has, and a rollout's warning."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute("ALTER TABLE hosts ADD features text[] NOT NULL DEFAULT '{}'")
    op.execute("ALTER TABLE rollouts ADD warning text NOT NULL DEFAULT ''")
    op.execute("CREATE INDEX revisions_aliased ON revisions (job, number) WHERE spec ? 'aliases'")
