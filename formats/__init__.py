"""Formats: what users write (YAML, JSON and CSV), and what clients and agents both speak."""
