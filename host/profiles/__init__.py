"""Applies a host profile: kernel settings, kernel arguments and the data filesystem."""
