"""Compose's own program. It needs no Docker engine to read a file."""

from opentwine.workers.dev.tools import Tool

COMPOSE = Tool("docker-compose", "5.5.1", ("docker-compose",))
