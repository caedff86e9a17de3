"""Which hosts of a maintenance go next, and when each is handed over and taken back.

A host passes through the phases waiting, draining, away, returning, restarting and done. It is
flagged `failed` if its action or its profile check fails, and `missing` if it does not come back.

Invariants: at most `max_parallel` hosts are between draining and done, and all of them are in one
fault domain. The only exception is a missing host that turns up. No host is away while anything on
it may run or would be lost.

`wave.py` has the steps of the workflow `Maintenance`, `hosts.py` those of `MaintainHost`, and
`commands.py` what operators can do meanwhile.
"""
