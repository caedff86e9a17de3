"""Connections, transactions, the outbox and migrations."""
