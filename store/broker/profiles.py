"""Host profiles, the switches that apply them, and the switches' failures."""

from collections.abc import Collection, Mapping
from functools import cache

from ...planning import profiles as rules
from ...planning.ownership import UNVERIFIED, Ownership, PoolProfile
from ...planning.profiles import QUARANTINE, Candidate, Failures, Setup
from ...schemas import names
from ...schemas.pool import ProfileSpec, huge_page_bytes
from ...schemas.tables import fleet, pools
from ..db import Transaction, columns
from . import drain_requests, host_state

# SQL for the hosts `h` that should have a pool's profile, and for those that have another.
_OF_POOL = "(h.lent_to = %(pool)s OR (h.owner = %(pool)s AND h.lent_to IS NULL))"
_OF_FREE_POOL = "(h.owner IS NULL AND h.lent_to IS NULL AND h.profile_version != 0)"
_DIFFERS = (
    "(h.profile, h.profile_version) IS DISTINCT FROM (%(profile)s::text, %(version)s::bigint)"
)


def of_pool(tx: Transaction, pool: str) -> PoolProfile:
    if pool == names.FREE_POOL:
        return PoolProfile()
    found = tx.tuples(
        "SELECT p.name, coalesce(p.version, 0), e.spec @> '{\"opportunistic\": true}', "
        "coalesce(p.spec -> 'hugepages', '{}') "
        "FROM entitlements e LEFT JOIN profiles p ON p.name = e.spec ->> 'profile' "
        "WHERE e.name = %(pool)s",
        pool=pool,
    )
    if not found:
        # A deleted pool counts as a borrower, so the files that it left on a host are removed.
        return PoolProfile(borrows=True)
    profile, version, borrows, pages = found[0]
    return PoolProfile(profile, version, borrows, huge_page_bytes(pages))


def spec_of(tx: Transaction, profile: str | None) -> ProfileSpec | None:
    row = tx.get(fleet.Profile, profile) if profile else None
    return ProfileSpec.model_validate(row.spec) if row else None


def new(tx: Transaction, name: str) -> fleet.Profile:
    """Versions go on from those of any deleted profile of this name, which a host may have."""
    last = tx.value("SELECT max(version) FROM host_setups WHERE profile = %(name)s", name=name)
    return fleet.Profile(name=name, version=last or 0)


def hosts_of(tx: Transaction, pool: str) -> list[str]:
    return tx.values(f"SELECT name FROM hosts h WHERE {_OF_POOL} ORDER BY name", pool=pool)


def users_of(tx: Transaction, profile: str, *, lock: bool = False) -> list[str]:
    query = "SELECT name FROM entitlements WHERE spec ->> 'profile' = %(profile)s ORDER BY name"
    return tx.values(query + " FOR NO KEY UPDATE" * lock, profile=profile)


def behind(
    tx: Transaction, pool: str, condition: str = "true", most: int | None = None
) -> list[str]:
    """The pool's hosts that lack its profile or are not ready. The urgent ones are first."""
    target = of_pool(tx, pool)
    return tx.values(
        f"""SELECT name FROM hosts h WHERE {_OF_FREE_POOL if pool == names.FREE_POOL else _OF_POOL}
        AND (NOT ready OR {_DIFFERS}) AND {condition}
        ORDER BY closed != '', ready, profile_version != %(unverified)s, tenants, idle_since, name
        LIMIT %(most)s""",
        pool=pool,
        profile=target.profile,
        version=target.version,
        unverified=UNVERIFIED,
        most=most,
    )


def next_to_switch(tx: Transaction, pool: str, most: int) -> list[str]:
    """While the pool's profile is being rolled out: the hosts that are ready, and lack it."""
    return behind(tx, pool, "ready", most) if in_switch(tx, pool=pool) else []


def not_set_up(tx: Transaction, pool: str, most: int) -> list[str]:
    return behind(tx, pool, "(tenants = 0 OR NOT ready)", most)


def to_choose_from(tx: Transaction, pool: str, most: int) -> list[str]:
    """The hosts outside any switch that lack the pool's profile or have its drain request."""
    free = "NOT EXISTS (SELECT FROM profile_switches WHERE host = {})"
    requested = tx.values(
        "SELECT host FROM drain_requests d WHERE owner = %(owner)s "
        f"AND phase IN ('notice', 'closed', 'draining') AND {free.format('d.host')}",
        owner=rules.owner_of(pool),
    )
    usable = f"state NOT IN ('lost', 'retired') AND {free.format('h.name')}"
    return sorted({*requested, *behind(tx, pool, usable, most)})


def in_switch(
    tx: Transaction, *, batch: str | None = None, pool: str | None = None
) -> dict[str, str]:
    """Each host of this switch, or of all the pool's switches, with the pool that chose it."""
    query = "SELECT host, pool FROM profile_switches WHERE batch = %(batch)s OR pool = %(pool)s"
    return dict(tx.tuples(query + " ORDER BY host", batch=batch, pool=pool))


def begin_switch(tx: Transaction, pool: str, batch: str, hosts: Collection[str]) -> None:
    tx.insert(pools.ProfileSwitch, [{"host": host, "batch": batch, "pool": pool} for host in hosts])


def leave_switch(tx: Transaction, leaving: Mapping[str, str]) -> None:
    """Takes hosts out of their switch. Each is given with the pool that chose it."""
    tx.delete(pools.ProfileSwitch, [{"host": host} for host in leaving])
    for pool in set(leaving.values()):
        owner = rules.owner_of(pool)
        requests = drain_requests.of_owner(tx, owner, leaving)
        drain_requests.end(tx, owner, [host for host, each in requests.items() if each.is_active])
        tx.signal(names.PROFILE_ROLLOUT, pool)
    signal_rollouts(tx, leaving)


def candidates(tx: Transaction, hosts: Collection[str], silent_after: float) -> list[Candidate]:
    """Locks the hosts."""
    parameters = {"hosts": host_state.lock(tx, hosts)}
    states = host_state.load(tx, hosts, silent_after)
    query = f"SELECT {columns(Setup)} FROM host_setups WHERE host = ANY(%(hosts)s)"
    setups = {setup.host: setup for setup in tx.select(Setup, query, **parameters)}
    query = f"SELECT {columns(Ownership)} FROM hosts WHERE name = ANY(%(hosts)s) ORDER BY name"

    @cache
    def wanted_by(pool: str) -> tuple[PoolProfile, Failures]:
        target = of_pool(tx, pool)
        return target, failures_of(tx, target.profile)

    return [
        Candidate(states[h.name], h, setups.get(h.name, Setup(h.name)), *wanted_by(h.profile_pool))
        for h in tx.select(Ownership, query, **parameters)
    ]


def failures_of(tx: Transaction, profile: str | None) -> Failures:
    rows = tx.rows(
        "SELECT f.host, f.detail, f.halts FROM profile_failures f "
        "LEFT JOIN profiles p ON p.name = f.profile "
        "LEFT JOIN drain_requests d ON d.id = f.quarantine "
        "WHERE f.profile = %(profile)s AND f.version = coalesce(p.version, 0) "
        "AND (f.quarantine IS NULL OR d.phase != 'ended') ORDER BY f.at",
        profile=profile or "",
    )
    hosts = {row.host: row.detail for row in rows}
    return Failures(hosts, rules.why_halted(profile, hosts, any(row.halts for row in rows)))


def record_of(tx: Transaction, setup: Setup) -> rules.Record:
    """How the profile that this host was asked for has fared elsewhere."""
    version, verified, quarantined = tx.tuples(
        """SELECT (SELECT version FROM profiles WHERE name = %(profile)s),
        (SELECT count(*) FROM host_setups WHERE profile = %(profile)s
            AND version = %(version)s AND state = 'verified'),
        (SELECT count(*) FROM drain_requests WHERE owner = %(owner)s AND phase = 'closed')""",
        profile=setup.profile,
        version=setup.version,
        owner=QUARANTINE,
    )[0]
    healthy = tx.value(
        "SELECT count(*) FROM (SELECT FROM hosts WHERE state = 'healthy' LIMIT %(enough)s) h",
        enough=rules.hosts_needed_to_quarantine(quarantined + 1),
    )
    return rules.Record(version, failures_of(tx, setup.profile), verified, quarantined, healthy)


def save_failure(tx: Transaction, setup: Setup, failure: rules.Failure) -> None:
    """The host is locked."""
    host, quarantine = setup.host, None
    if failure.quarantine:
        quarantine = drain_requests.put(tx, QUARANTINE, {host: failure.quarantine})[host]
    key = {"profile": setup.profile or "", "host": host}
    facts = {"version": setup.version, "detail": setup.detail, "halts": failure.halts, "at": tx.now}
    tx.upsert(pools.ProfileFailure, [key | facts | {"quarantine": quarantine}])


def reset_failures(
    tx: Transaction, *, profile: str | None = None, hosts: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Forgets the failures of this profile, or on these hosts, and ends their quarantines.

    Returns the hosts that had failed, and the entitlements that have those profiles.
    """
    chosen = "FROM profile_failures WHERE profile = %(profile)s OR host = ANY(%(hosts)s)"
    parameters = {"profile": profile, "hosts": list(hosts)}
    failed = host_state.lock(tx, tx.values(f"SELECT host {chosen}", **parameters))
    rows = tx.rows(f"DELETE {chosen} RETURNING host, profile, quarantine", **parameters)
    drain_requests.end(tx, QUARANTINE, [row.host for row in rows if row.quarantine])
    concerned = {row.profile for row in rows} | {profile or ""}
    users = [user for each in sorted(concerned) for user in users_of(tx, each)]
    tx.signal(names.PROFILE_ROLLOUT, users)
    signal_rollouts(tx, failed)
    return failed, users


def signal_rollouts(tx: Transaction, hosts: Collection[str]) -> None:
    """Signals the pools that may have to switch any of these hosts."""
    if hosts:
        concerned = tx.values(
            "SELECT DISTINCT coalesce(lent_to, owner, %(free)s) FROM hosts h "
            "WHERE name = ANY(%(hosts)s) AND (profile_version != 0 OR NOT ready OR EXISTS (SELECT "
            "FROM entitlements WHERE name = coalesce(h.lent_to, h.owner) AND spec ? 'profile'))",
            free=names.FREE_POOL,
            hosts=list(hosts),
        )
        tx.signal(names.PROFILE_ROLLOUT, concerned)


def forget_setup(tx: Transaction, host: str) -> None:
    """The locked host has a new agent, so its profile must be applied and verified again."""
    tx.execute("UPDATE host_setups SET state = 'void' WHERE host = %(host)s", host=host)
    concerned = tx.values(
        "UPDATE hosts SET ready = lent_to IS NULL AND offered WHERE name = %(host)s "
        "AND (owner IS NOT NULL OR lent_to IS NOT NULL) RETURNING coalesce(lent_to, owner)",
        host=host,
    )
    tx.signal(names.PROFILE_ROLLOUT, concerned)


def note_faults(tx: Transaction, faults: Mapping[str, str]) -> None:
    """Starts a new switch for each host that has just reported that its profile has drifted.

    Call this before their heartbeats are written.
    """
    if not faults:
        return
    query = "SELECT host FROM beats WHERE host = ANY(%(hosts)s) AND profile_fault != ''"
    new = sorted(faults.keys() - set(tx.values(query, hosts=list(faults))))
    for name in new:
        message = f"{name} cannot keep its profile: {faults[name]}"
        tx.record("profile.drifted", message, author=name, host=name)
    tx.update(fleet.Host, [{"name": name, "profile_version": UNVERIFIED} for name in new])
    signal_rollouts(tx, new)
