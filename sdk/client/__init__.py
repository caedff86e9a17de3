"""The typed client of the JSON API. Each part is a `Resource` that loads on first use."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .transport import Transport, find_server

if TYPE_CHECKING:
    from .capacity import Fleet
    from .discovery import Discovery
    from .documents import Documents
    from .dry_runs import DryRuns
    from .events import Events
    from .hosts import Hosts
    from .jobs import Jobs, Rollouts
    from .maintenance import Maintenances
    from .metrics import Metrics
    from .notifications import Notifications
    from .pages import Pages
    from .pools import Entitlements, Profiles
    from .recovery import Recovery
    from .regions import Regions
    from .secrets import Secrets
    from .shards import Shards
    from .tasks import Tasks
    from .tokens import Tokens
    from .volumes import Volumes

_RESOURCES = {
    "discovery": ".discovery:Discovery",
    "documents": ".documents:Documents",
    "dry_run": ".dry_runs:DryRuns",
    "entitlements": ".pools:Entitlements",
    "events": ".events:Events",
    "fleet": ".capacity:Fleet",
    "hosts": ".hosts:Hosts",
    "jobs": ".jobs:Jobs",
    "maintenances": ".maintenance:Maintenances",
    "metrics": ".metrics:Metrics",
    "notifications": ".notifications:Notifications",
    "pages": ".pages:Pages",
    "profiles": ".pools:Profiles",
    "regions": ".regions:Regions",
    "recovery": ".recovery:Recovery",
    "rollouts": ".jobs:Rollouts",
    "secrets": ".secrets:Secrets",
    "shards": ".shards:Shards",
    "tasks": ".tasks:Tasks",
    "tokens": ".tokens:Tokens",
    "volumes": ".volumes:Volumes",
}


class Client:
    """A client of the servers in `url`, separated by commas. It is safe to share between threads.

    Missing arguments come from TW_URL, TW_TOKEN and TW_CA_FILE, or else from the running dev stack
    or from `tw login`.
    An error from the server is raised as the matching class in `opentwine.schemas.errors`.
    """

    discovery: "Discovery"
    documents: "Documents"
    dry_run: "DryRuns"
    entitlements: "Entitlements"
    events: "Events"
    fleet: "Fleet"
    hosts: "Hosts"
    jobs: "Jobs"
    maintenances: "Maintenances"
    metrics: "Metrics"
    notifications: "Notifications"
    pages: "Pages"
    profiles: "Profiles"
    regions: "Regions"
    recovery: "Recovery"
    rollouts: "Rollouts"
    secrets: "Secrets"
    shards: "Shards"
    tasks: "Tasks"
    tokens: "Tokens"
    volumes: "Volumes"

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ca_file: str | Path | None = None,
        timeout: float = 60,
    ) -> None:
        self.transport = Transport(find_server(url, token, ca_file), timeout)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _RESOURCES:
                raise AttributeError(f"'Client' object has no attribute {name!r}")
            module, resource = _RESOURCES[name].split(":")
            return getattr(import_module(module, __name__), resource)(self.transport)

    def close(self) -> None:
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
