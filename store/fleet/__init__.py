"""The hosts: their inventory, their heartbeats and their health."""
