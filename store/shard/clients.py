"""The jobs whose templates use another job's `healthy`. They are that job's clients."""

from collections.abc import Collection

from ...planning.gate.inputs import endpoints_key, endpoints_version
from ...schemas import names
from ...schemas.access import may_see
from ...schemas.tables.jobs import Watch
from ..db import Transaction
from ..db.transaction import REGION
from ..directory import audiences, homes
from .discovery import CURRENT_ATTEMPT, endpoints_here


def register(tx: Transaction, client: str, watched: Collection[str]) -> None:
    tx.region.execute("DELETE FROM watches WHERE client = %(client)s", client=client)
    tx.region.insert(Watch, [{"watched": job, "client": client} for job in watched])


def clients_of(tx: Transaction, job: str) -> dict[str, int]:
    """For each client, how many of its healthy tasks still use an older list of the job's tasks.

    A client whose store is down cannot reload, so nothing waits for it. Nor does the job of a
    private entitlement wait for other entitlements' clients, which do not see its tasks.
    """
    query = "SELECT client FROM watches WHERE watched = %(job)s"
    regions = tx.each_store([REGION])
    clients = {client: 0 for region in regions for client in region.values(query, job=job)}
    if not clients:
        return {}
    (endpoints,) = endpoints_here(tx, [job])
    for home, its_jobs in homes.of_reachable_jobs(tx, clients):
        for client, entitlement, outdated in home.tuples(
            f"""SELECT t.job, (SELECT entitlement FROM jobs WHERE name = t.job), count(*)
            FROM tasks t, {CURRENT_ATTEMPT}
            WHERE t.job = ANY(%(clients)s) AND t.serving AND a.healthy
                AND (a.loaded ->> %(key)s != %(version)s OR a.received ->> %(key)s != %(version)s)
            GROUP BY t.job""",
            clients=its_jobs,
            key=endpoints_key(job),
            version=endpoints_version(endpoints.endpoints),
        ):
            if may_see([entitlement], endpoints.private_to):
                clients[client] = outdated
    return clients


def signal_if_changed(tx: Transaction, job: str, clients: Collection[str]) -> None:
    """Whatever changes a job's endpoints also starts a round of it, which ends with this call."""
    if tx.execute(
        "UPDATE jobs SET endpoints_told = %(version)s "
        "WHERE name = %(job)s AND endpoints_told != %(version)s",
        job=job,
        version=endpoints_version(endpoints_here(tx, [job])[0].endpoints),
    ):
        audiences.signal(tx, audiences.REFERRERS, [job])
        tx.signal(names.JOB, {job}.intersection(clients))
