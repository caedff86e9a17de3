"""Temporal workflows: order and waiting only."""
