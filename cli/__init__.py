"""The `tw` command."""
