"""Volumes on this host: their sizes, their copies to other hosts, and their backups."""
