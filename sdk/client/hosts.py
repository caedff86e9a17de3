"""Hosts."""

from collections.abc import Iterable, Iterator
from itertools import islice

from ...schemas.inventory import HostFacts
from ...schemas.views.hosts import MAX_IMPORT, Failover, HostStatus, HostView, Imported
from .transport import Resource, segment

# Well below what a server takes in one request.
_BATCH = MAX_IMPORT // 4


class Hosts(Resource):
    def list(
        self,
        *,
        state: str | None = None,
        health: str | None = None,
        drain: str | None = None,
        only: str | None = None,
        datacenter: str | None = None,
        power_domain: str | None = None,
        rack: str | None = None,
        entitlement: str | None = None,
        lent_to: str | None = None,
        profile: str | None = None,
        free: bool = False,
        prefix: str | None = None,
        search: str | None = None,
        limit: int | None = None,
    ) -> Iterator[HostView]:
        return self._api.pages(
            HostView,
            "/hosts",
            limit,
            state=state,
            health=health,
            drain=drain,
            only=only,
            datacenter=datacenter,
            power_domain=power_domain,
            rack=rack,
            entitlement=entitlement,
            lent_to=lent_to,
            profile=profile,
            free=free,
            prefix=prefix,
            search=search,
        )

    def status(self, host: str) -> HostStatus:
        return self._api.get(HostStatus, f"/hosts/{segment(host)}")

    def fence(self, host: str) -> HostStatus:
        """Confirms that nothing runs on a lost host any more."""
        return self._api.post(HostStatus, f"/hosts/{segment(host)}/fence")

    def failover(self) -> Failover:
        return self._api.get(Failover, "/failover")

    def release_brake(self) -> Failover:
        """Lets failover go ahead, although many hosts stopped answering at the same time."""
        return self._api.post(Failover, "/failover/release")

    def add(self, hosts: Iterable[HostFacts], *, replace: bool = False) -> Imported:
        """Reads all of `hosts`, then adds or updates them in batches. Safe to repeat.

        With `replace`, a host loses the labels and places of earlier imports that this one lacks.
        """
        body = b'{"hosts":[%s],"replace":true}' if replace else b'{"hosts":[%s]}'
        encoded = (host.model_dump_json(exclude_defaults=True).encode() for host in hosts)
        batches = [*iter(lambda: b",".join(islice(encoded, _BATCH)), b"")]
        total = Imported(added=0, updated=0)
        for batch in batches:
            imported = self._api.post(Imported, "/hosts", body % batch)
            total.added += imported.added
            total.updated += imported.updated
        return total
