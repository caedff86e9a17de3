"""Regions: peers, the global rollouts that start here, and the orders that arrive here."""
