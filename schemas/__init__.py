"""Specs, messages and tables."""
