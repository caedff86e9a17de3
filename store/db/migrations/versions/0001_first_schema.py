"""The first schema."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None


def upgrade() -> None:
    _create_tables()
    op.execute(
        """CREATE FUNCTION mark_changed() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.changed = pg_current_xact_id()::text::bigint; RETURN NEW; END $$"""
    )
    op.execute(
        "CREATE TRIGGER mark_changed BEFORE UPDATE ON hosts "
        "FOR EACH ROW EXECUTE FUNCTION mark_changed()"
    )
    op.execute("INSERT INTO listening (id) VALUES (1)")
    op.execute(
        "INSERT INTO entitlements (name, pool, spec) VALUES "
        "('default', 'default', jsonb_build_object('kind', 'entitlement', 'name', 'default'))"
    )


def _create_tables() -> None:
    op.create_table(
        "attempts",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("index", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("ports", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column(
            "gpus", postgresql.ARRAY(sa.Integer()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column("state", sa.Text(), server_default=sa.text("'preparing'"), nullable=False),
        sa.Column("serial", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("healthy", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=True),
        sa.Column("restarts", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("exit_code", sa.Integer(), nullable=True),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column(
            "ports_in_use",
            postgresql.ARRAY(sa.Text()),
            server_default=sa.text("'{}'"),
            nullable=False,
        ),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("changed_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("job", "index", "generation"),
    )
    op.create_index(
        "attempts_exited",
        "attempts",
        ["changed_at"],
        unique=False,
        postgresql_where=sa.text("state = 'exited'"),
    )
    op.create_index(
        "attempts_live_by_host",
        "attempts",
        ["host"],
        unique=False,
        postgresql_where=sa.text("state != 'exited'"),
    )
    op.create_table(
        "autoscalers",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("count", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("demand", sa.Double(), nullable=True),
        sa.Column("decided_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("peak", sa.BigInteger(), nullable=True),
        sa.Column("state", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.PrimaryKeyConstraint("job"),
    )
    op.create_table(
        "beats",
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("datacenter", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("seen_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("boot_id", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("usage", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("profile_fault", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.PrimaryKeyConstraint("host"),
    )
    op.create_index("beats_by_datacenter", "beats", ["datacenter"], unique=False)
    op.create_table(
        "cron_firings",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job"),
    )
    op.create_table(
        "demand_slots",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("series", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("slot", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("demand", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("job", "series", "slot"),
    )
    op.create_table(
        "entitlements",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("spec", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("shard", sa.Text(), nullable=True),
        sa.Column("shard_epoch", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("hosts_used", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("cpu_used", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("memory_used", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column(
            "at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("entitlement", sa.Text(), nullable=True),
        sa.Column("job", sa.Text(), nullable=True),
        sa.Column("host", sa.Text(), nullable=True),
        sa.Column("data", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("events_by_entitlement", "events", ["entitlement", "id"], unique=False)
    op.create_index("events_by_host", "events", ["host", "id"], unique=False)
    op.create_index("events_by_job", "events", ["job", "id"], unique=False)
    op.create_table(
        "global_rollouts",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("entitlement", sa.Text(), nullable=False),
        sa.Column("spec", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("by_admin", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("nonce", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("journey", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column(
            "started_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("global_rollouts_by_job", "global_rollouts", ["job", "id"], unique=False)
    op.create_index(
        "global_rollouts_open",
        "global_rollouts",
        ["job"],
        unique=True,
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_table(
        "health_checks",
        sa.Column("datacenter", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("checked_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("datacenter"),
    )
    op.create_table(
        "holds",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("impact", sa.Text(), server_default=sa.text("'runtime_state'"), nullable=False),
        sa.Column("phase", sa.Text(), server_default=sa.text("'notice'"), nullable=False),
        sa.Column("action", sa.Text(), nullable=True),
        sa.Column(
            "starts_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("ends_at", sa.Double(), nullable=True),
        sa.Column("deadline", sa.Double(), nullable=True),
        sa.Column("note", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("holds_by_owner", "holds", ["owner", "phase"], unique=False)
    op.create_index(
        "holds_open",
        "holds",
        ["host", "owner"],
        unique=True,
        postgresql_where=sa.text("phase != 'ended'"),
    )
    op.create_table(
        "host_counts",
        sa.Column("entitlement", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("minute", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("hosts", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("entitlement", "minute"),
    )
    op.create_table(
        "host_setups",
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("profile", sa.Text(), nullable=True),
        sa.Column("version", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("clear", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'asked'"), nullable=False),
        sa.Column("detail", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("silences", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("has_kernel_args", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("quiet_until", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("private", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.PrimaryKeyConstraint("host"),
    )
    op.create_index("host_setups_by_profile", "host_setups", ["profile", "version"], unique=False)
    op.create_table(
        "host_time",
        sa.Column("entitlement", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("seconds", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("hosts", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("as_of", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("lent", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("borrowed", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("entitlement"),
    )
    op.create_table(
        "hosts",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), server_default=sa.text("'real'"), nullable=False),
        sa.Column("address", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("region", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("datacenter", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("power_domain", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("rack", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("type", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("labels", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("cpu", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("memory", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("disk", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("gpu_model", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("idle_watts", sa.Double(), nullable=True),
        sa.Column("peak_watts", sa.Double(), nullable=True),
        sa.Column(
            "drivers", postgresql.ARRAY(sa.Text()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column(
            "actions", postgresql.ARRAY(sa.Text()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column("agent_id", sa.Text(), nullable=True),
        sa.Column("agent_version", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'expected'"), nullable=False),
        sa.Column(
            "state_since",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("fenced", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("closed", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("lent_to", sa.Text(), nullable=True),
        sa.Column("offered", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("profile", sa.Text(), nullable=True),
        sa.Column("profile_version", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("ready", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("last_user", sa.Text(), nullable=True),
        sa.Column("idle_since", sa.Double(), nullable=True),
        sa.Column("kept_until", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("cpu_used", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("memory_used", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("disk_used", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "gpus_used",
            postgresql.ARRAY(sa.Integer()),
            server_default=sa.text("'{}'"),
            nullable=False,
        ),
        sa.Column("tenants", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "changed",
            sa.BigInteger(),
            server_default=sa.text("pg_current_xact_id()::text::bigint"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index(
        "hosts_by_borrower",
        "hosts",
        ["lent_to"],
        unique=False,
        postgresql_where=sa.text("lent_to IS NOT NULL"),
    )
    op.create_index("hosts_by_change", "hosts", ["changed"], unique=False)
    op.create_index(
        "hosts_by_owner",
        "hosts",
        ["owner"],
        unique=False,
        postgresql_where=sa.text("owner IS NOT NULL"),
    )
    op.create_index("hosts_by_place", "hosts", ["datacenter", "power_domain", "rack"], unique=False)
    op.create_index(
        "hosts_kept",
        "hosts",
        ["kept_until"],
        unique=False,
        postgresql_where=sa.text("owner IS NULL"),
    )
    op.create_index(
        "hosts_not_healthy",
        "hosts",
        ["state"],
        unique=False,
        postgresql_where=sa.text("state != 'healthy'"),
    )
    op.create_index(
        "hosts_set_up",
        "hosts",
        ["owner"],
        unique=False,
        postgresql_where=sa.text("profile_version != 0"),
    )
    op.create_table(
        "jobs",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("entitlement", sa.Text(), nullable=False),
        sa.Column("type", sa.Text(), server_default=sa.text("'service'"), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("stable_revision", sa.BigInteger(), nullable=True),
        sa.Column("rollout_id", sa.BigInteger(), nullable=True),
        sa.Column("count", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("goal", sa.Text(), server_default=sa.text("'run'"), nullable=False),
        sa.Column("paused", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("delete_volumes", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("gone", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "settled_generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False
        ),
        sa.Column("restart_before", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("operations_made", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("sequence", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("offer", postgresql.JSONB(), nullable=True),
        sa.Column("gate_reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("controller_fault", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("waiting", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("waiting_since", sa.Double(), nullable=True),
        sa.Column(
            "refers_to", postgresql.ARRAY(sa.Text()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index("jobs_by_entitlement", "jobs", ["entitlement", "name"], unique=False)
    op.create_index(
        "jobs_by_reference", "jobs", ["refers_to"], unique=False, postgresql_using="gin"
    )
    op.create_index(
        "jobs_of_type_system",
        "jobs",
        ["entitlement"],
        unique=False,
        postgresql_where=sa.text("type = 'system'"),
    )
    op.create_index(
        "jobs_waiting",
        "jobs",
        ["waiting_since"],
        unique=False,
        postgresql_where=sa.text("waiting_since IS NOT NULL"),
    )
    op.create_table(
        "leftovers",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("index", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("delete_volume", sa.BigInteger(), nullable=True),
        sa.Column("may_run", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("sent_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("job", "index", "generation", "host"),
    )
    op.create_index("leftovers_by_host", "leftovers", ["host"], unique=False)
    op.create_table(
        "lineage",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("mark", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "listening",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("since", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("until", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("brake", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("released_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "loans",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("lender", sa.Text(), nullable=True),
        sa.Column("borrower", sa.Text(), nullable=False),
        sa.Column("started_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.Column("recalled_at", sa.Double(), nullable=True),
        sa.Column("deadline", sa.Double(), nullable=True),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("hold", sa.BigInteger(), nullable=True),
        sa.Column("keep_for", sa.Double(), nullable=True),
        sa.Column("promised", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("loans_by_borrower", "loans", ["borrower", "id"], unique=False)
    op.create_index(
        "loans_by_hold",
        "loans",
        ["hold"],
        unique=False,
        postgresql_where=sa.text("hold IS NOT NULL"),
    )
    op.create_index("loans_by_lender", "loans", ["lender", "id"], unique=False)
    op.create_index(
        "loans_open", "loans", ["host"], unique=True, postgresql_where=sa.text("ended_at IS NULL")
    )
    op.create_table(
        "maintenance_hosts",
        sa.Column("maintenance", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("domain", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'waiting'"), nullable=False),
        sa.Column("since", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("remaining", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("tries", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("worked", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column(
            "awaited", postgresql.ARRAY(sa.Text()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.PrimaryKeyConstraint("maintenance", "host"),
    )
    op.create_index("maintenance_hosts_by_host", "maintenance_hosts", ["host"], unique=False)
    op.create_index(
        "maintenance_hosts_by_state",
        "maintenance_hosts",
        ["maintenance", "state", "domain"],
        unique=False,
    )
    op.create_table(
        "maintenances",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("spec", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("drain", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("created_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("starts_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=True),
        sa.Column("duration", sa.Double(), nullable=True),
        sa.Column("state", sa.Text(), server_default=sa.text("'scheduled'"), nullable=False),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("needs_person", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("domain", sa.Text(), nullable=True),
        sa.Column("failures", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("single_file", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("progress_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("began_at", sa.Double(), nullable=True),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_index(
        "maintenances_open",
        "maintenances",
        ["starts_at"],
        unique=False,
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_table(
        "metric_sources",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "operations",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("index", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("created_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'pending'"), nullable=False),
        sa.Column("from_host", sa.Text(), nullable=True),
        sa.Column("to_host", sa.Text(), nullable=True),
        sa.Column("only_host", sa.Text(), nullable=True),
        sa.Column("hold", sa.BigInteger(), nullable=True),
        sa.Column("deadline", sa.Double(), nullable=True),
        sa.Column("gated", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("leave", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("discard", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("start_first", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("spare", sa.Integer(), nullable=True),
        sa.Column("no_room", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("fallback", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("fetched", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("fetch_error", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("retry_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("blocked", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("ready_since", sa.BigInteger(), nullable=True),
        sa.Column("overridden", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("forced", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("approved_at", sa.Double(), nullable=True),
        sa.Column("outcome", sa.Text(), nullable=True),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("job", "number"),
    )
    op.create_table(
        "peers",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("sealed_token", sa.Text(), nullable=False),
        sa.Column("authority", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "placements",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("index", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("entitlement", sa.Text(), nullable=False),
        sa.Column("shape", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("cpu", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("memory", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("disk", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "gpus", postgresql.ARRAY(sa.Integer()), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column(
            "gpu_shares",
            postgresql.ARRAY(sa.Integer()),
            server_default=sa.text("'{}'"),
            nullable=False,
        ),
        sa.Column("ports", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column(
            "taken_ports",
            postgresql.ARRAY(sa.Integer()),
            server_default=sa.text("'{}'"),
            nullable=False,
        ),
        sa.Column("volume_id", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("tenant", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("charged", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column(
            "cleared_for",
            postgresql.ARRAY(sa.BigInteger()),
            server_default=sa.text("'{}'"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("job", "index", "host"),
    )
    op.create_index("placements_by_host", "placements", ["host"], unique=False)
    op.create_index(
        "placements_by_port",
        "placements",
        ["taken_ports"],
        unique=False,
        postgresql_using="gin",
        postgresql_where=sa.text("taken_ports != '{}'"),
    )
    op.create_table(
        "power_limits",
        sa.Column("level", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("datacenter", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("watts", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("level", "name", "datacenter"),
    )
    op.create_table(
        "power_readings",
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("watts", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("measured_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("host"),
    )
    op.create_table(
        "profile_failures",
        sa.Column("profile", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("detail", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("hold", sa.BigInteger(), nullable=True),
        sa.Column("halts", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column(
            "at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("profile", "host"),
    )
    op.create_table(
        "profiles",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), server_default=sa.text("1"), nullable=False),
        sa.Column("spec", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "pushed_values",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("value", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("measured_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("job", "name"),
    )
    op.create_table(
        "rebalance_moves",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column(
            "at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("index", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("rebalance_moves_by_time", "rebalance_moves", ["at"], unique=False)
    op.create_table(
        "recoveries",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("open", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("certain", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("known_until", sa.Double(), nullable=True),
        sa.Column(
            "began_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "recoveries_open", "recoveries", ["open"], unique=True, postgresql_where=sa.text("open")
    )
    op.create_table(
        "relay_answers",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("question", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        prefixes=["UNLOGGED"],
    )
    op.create_index("relay_answers_by_question", "relay_answers", ["question"], unique=False)
    op.create_table(
        "relay_questions",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column(
            "wanted_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("id"),
        prefixes=["UNLOGGED"],
    )
    op.create_index("relay_questions_by_host", "relay_questions", ["host"], unique=False)
    op.create_table(
        "revisions",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("spec", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("task_version", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("image_digest", sa.Text(), nullable=True),
        sa.Column(
            "secret_versions", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False
        ),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("note", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("job", "number"),
    )
    op.create_index(
        "revisions_autoscaled",
        "revisions",
        ["job", "number"],
        unique=False,
        postgresql_where=sa.text("spec ? 'autoscale'"),
    )
    op.create_index(
        "revisions_scheduled",
        "revisions",
        ["job", "number"],
        unique=False,
        postgresql_where=sa.text("spec ? 'schedule'"),
    )
    op.create_table(
        "rollouts",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("workflow_id", sa.Text(), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("'running'"), nullable=False),
        sa.Column("promoted", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("is_revert", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("reverted_by", sa.BigInteger(), nullable=True),
        sa.Column("reason", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("updated", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column(
            "started_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("rollouts_by_job", "rollouts", ["job", "id"], unique=False)
    op.create_index(
        "rollouts_open",
        "rollouts",
        ["started_at"],
        unique=False,
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_table(
        "scaling_points",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("at", sa.Double(), autoincrement=False, nullable=False),
        sa.Column("count", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("demand", sa.Double(), nullable=True),
        sa.Column("forecast", sa.Double(), nullable=True),
        sa.Column("lasting", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.PrimaryKeyConstraint("job", "at"),
    )
    op.create_table(
        "schedulers",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("shard", sa.Text(), nullable=False),
        sa.Column("machine", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("version", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("seen_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "secrets",
        sa.Column("entitlement", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("sealed", sa.Text(), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("entitlement", "name", "version"),
    )
    op.create_table(
        "shard_moves",
        sa.Column("entitlement", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("epoch", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("source", sa.Text(), nullable=True),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("author", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("jobs_left", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("started_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("entitlement"),
    )
    op.create_table(
        "shards",
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column(
            "seen_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("task_failures", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "sign_in_links",
        sa.Column("code_hash", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("token_id", sa.Text(), nullable=False),
        sa.Column("page", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("code_hash"),
    )
    op.create_table(
        "strays",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("index", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("state", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("serial", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("healthy", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=True),
        sa.Column("restarts", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("description", sa.Text(), nullable=True),
        sa.Column("entitlement", sa.Text(), nullable=True),
        sa.Column("ports", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column("trusted", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("doomed", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column(
            "found_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("job", "index", "generation", "host"),
    )
    op.create_index("strays_by_host", "strays", ["host"], unique=False)
    op.create_table(
        "submissions",
        sa.Column("request_id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("workflow_id", sa.Text(), nullable=False),
        sa.Column("result", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("request_id"),
    )
    op.create_index("submissions_by_workflow", "submissions", ["workflow_id"], unique=False)
    op.create_table(
        "tasks",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("index", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("role", sa.Text(), server_default=sa.text("'regular'"), nullable=False),
        sa.Column("host", sa.Text(), nullable=True),
        sa.Column("home", sa.Text(), nullable=True),
        sa.Column("generation", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("sent_at", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("attached", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("serving", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("has_run", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("restarts_told", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("replacement", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("joining", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("inputs", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("place", postgresql.JSONB(), nullable=True),
        sa.Column("outcome", sa.Text(), nullable=True),
        sa.Column("failures", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("not_before", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("request", postgresql.JSONB(), nullable=True),
        sa.Column("choices", postgresql.JSONB(), server_default=sa.text("'{}'"), nullable=False),
        sa.PrimaryKeyConstraint("job", "index"),
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("secret_hash", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("entitlement", sa.Text(), nullable=True),
        sa.Column("host", sa.Text(), nullable=True),
        sa.Column(
            "created_at",
            sa.Double(),
            server_default=sa.text("extract(epoch FROM clock_timestamp())"),
            nullable=False,
        ),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "wakes",
        sa.Column("kind", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("due", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("stamp", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("signalled", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("starved", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.PrimaryKeyConstraint("kind", "key"),
    )
    op.create_index("wakes_by_due", "wakes", ["due"], unique=False)
    op.create_table(
        "whole_requests",
        sa.Column("job", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("sequence", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("body", sa.Text(), server_default=sa.text("''"), nullable=False),
        sa.PrimaryKeyConstraint("job"),
    )
