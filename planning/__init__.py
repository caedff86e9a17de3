"""Pure decisions. No I/O: time and seed are arguments."""
