"""Temporal's task queues and workflow ids."""

MAIN_QUEUE = "opentwine"
# The workflow header in which the gateway and the API stamp the id of the caller's token.
CALLER_HEADER = "opentwine-caller"
# The one signal that every workflow takes. It means only "look again".
LOOK_SIGNAL = "look"


def shard_queue(shard: str) -> str:
    return f"shard/{shard}"


def host_queue(host: str) -> str:
    return f"host/{host}"


def controller_queue(entitlement: str, name: str) -> str:
    return f"controller/{entitlement}/{name}"


def rollout_prefix(entitlement: str) -> str:
    return f"rollout/{entitlement}/"
