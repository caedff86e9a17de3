"""Reading what users write: YAML, JSON and CSV."""
