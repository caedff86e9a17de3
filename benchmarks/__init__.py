"""Measurements, each beside a peer in the same run. `scripts/bench` runs them."""
