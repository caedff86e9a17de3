"""Read-only queries for the API and the pages.

Each takes `(tx, caller, ...)` and returns only what that caller may see.
"""
