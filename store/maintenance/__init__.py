"""Maintenances and drains. Every change to one is made under `record.lock`."""
