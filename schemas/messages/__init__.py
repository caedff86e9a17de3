"""The messages that processes exchange, over Temporal and HTTP."""
