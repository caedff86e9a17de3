"""The Resource Broker's data: hosts, health, ownership, drains, loans, profiles, maintenances."""
