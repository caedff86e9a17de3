"""Temporal's task queues, workflow ids and signal."""

MAIN_QUEUE = "opentwine"

# The workflow header in which the gateway and the API stamp the id of the caller's token.
CALLER_HEADER = "opentwine-caller"

# The one signal that every workflow takes. It means that something has changed in the database.
CHANGED_SIGNAL = "look"

# The kinds of workflow that the outbox signals. A workflow's id is `KIND/KEY`, but for a rollout,
# whose id is chosen by whoever starts it.
JOB = "job"
ROLLOUT = "rollout"
GLOBAL_ROLLOUT = "global-rollout"
MAINTENANCE = "maintenance"
MAINTAIN_HOST = "maintain-host"
PROFILE_ROLLOUT = "profile"
PROFILE_SWITCH = "profile-switch"
OFFER_HOSTS = "handoff"
ELASTIC_HANDOFF = "elastic-handoff"
HOST_SWAP = "swap"
SHARD_MIGRATION = "shard-migration"
BACKUP_SCHEDULE = "backup-schedule"
# By the kind of work. Their keys are `JOB/INDEX/ID`.
VOLUME_WORK = {"move": "volume-move", "restore": "volume-restore", "backup": "volume-backup"}
# These kinds in the outbox are for another database, and `activities/exchange.py` delivers them.
HOST_REPORT = "host-report"
RELAY = "relay"

# PostgreSQL notifies this channel with the name of a job whose endpoints have changed.
ENDPOINTS_CHANNEL = "opentwine_endpoints"

# Stands for the hosts that nobody owns. No entitlement can have this name.
FREE_POOL = "free_pool"


def shard_queue(shard: str) -> str:
    return f"shard/{shard}"


def host_queue(host: str) -> str:
    return f"host/{host}"


def controller_queue(entitlement: str, name: str) -> str:
    return f"controller/{entitlement}/{name}"


def rollout_prefix(entitlement: str) -> str:
    return f"rollout/{entitlement}/"


def names_topic(entitlement: str) -> str:
    """On `ENDPOINTS_CHANNEL`, where every other payload is a job's name."""
    return f"entitlement/{entitlement}"
