"""One task at a time, and task 0, the primary, last.

tw controller examples/controllers/replicas_first.py --name store --entitlement storage
"""

from opentwine.sdk import Controller, Request, Response, approve, hold

PRIMARY = 0


class ReplicasFirst(Controller):
    def decide(self, request: Request) -> Response:
        repairs = [op for op in request.pending if op.task in request.unhealthy]
        if repairs:
            return approve(repairs)
        if request.unhealthy and request.count > 0:
            return hold(f"waiting for tasks {request.unhealthy} to be healthy")
        in_order = sorted(request.pending, key=lambda op: op.task == PRIMARY)
        return approve(in_order[:1], "one at a time, the primary last")
