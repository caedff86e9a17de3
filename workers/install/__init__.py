"""`tw install` and `tw doctor`: setting up a machine under systemd, and checking it."""
