"""Temporal activities: load, decide, commit."""
