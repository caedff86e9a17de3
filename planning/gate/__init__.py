"""The gate: the only code that decides to start or stop a task.

Nothing tells the gate what to do. Each round compares a job's tasks with its spec, with the drain
requests on its hosts and with its users' requests, and derives the operations from them. So any
round can be the first after a crash.

Start reading at `round.py`. `run_round` leaves its arguments as they are and returns the changes.
The other modules are its steps, and work on the round's own draft of the job.
"""
