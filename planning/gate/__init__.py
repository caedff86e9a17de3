"""The gate: the only code that decides to start or stop a task.

Nothing here is told what to do. Each round compares a job's tasks with its spec, its hosts' holds
and its users' requests, and derives the operations from that, so any round can be the first after
a crash. `round.py` is the place to start reading.
"""
