"""Run by Alembic, inside the transaction that `store.migrate.upgrade` has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
