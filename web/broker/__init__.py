"""The Resource Broker's process: it holds the agents' connections. `broker.py` is the core."""
