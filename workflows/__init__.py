"""Temporal workflows: the order of each procedure's steps, its waits, and what follows a failure.

`procedure.py` explains `step`, `until` and `finish`, which all of them use. The steps themselves
are in `activities/`, and the decisions in `planning/`.
"""
