"""Connections, transactions, the outbox and migrations."""

from .database import Database
from .transaction import Transaction, as_row, columns

__all__ = ["Database", "Transaction", "as_row", "columns"]
