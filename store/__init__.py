"""PostgreSQL transactions and migrations."""
