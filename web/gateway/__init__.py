"""The Temporal gateway: the only way to Temporal for agents, controllers and teams."""

from .server import start_gateway

__all__ = ["start_gateway"]
