"""OpenTwine: a cluster manager that asks the application before it stops anything."""

__version__ = "0.2.0"
