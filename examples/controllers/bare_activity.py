"""A controller with nothing of OpenTwine in it: one Temporal activity, from dict to dict.

python examples/controllers/bare_activity.py ENTITLEMENT NAME
"""

import asyncio
import os
import sys
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker


@activity.defn(name="TaskControl")
async def task_control(request: dict[str, Any]) -> dict[str, Any]:
    down = request["unhealthy"]
    ready = [op["id"] for op in request["pending"] if not down or op["task"] in down]
    return {"ack": ready[:1], "reason": "one task at a time"}


async def main(entitlement: str, name: str) -> None:
    client = await Client.connect(
        os.environ["TW_TEMPORAL_ADDRESS"],
        namespace=os.environ["TW_TEMPORAL_NAMESPACE"],
        api_key=os.environ["TW_TOKEN"],
        # As for the dev stack. Use True where the gateway has a certificate.
        tls=False,
    )
    queue = f"controller/{entitlement}/{name}"
    await Worker(client, task_queue=queue, activities=[task_control]).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
