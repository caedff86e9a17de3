"""The steps of `ProfileRollout`, whose key is a pool, and of `HostProfileSwitch`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..planning import drains
from ..planning import profiles as rules
from ..planning.ownership import PoolProfile
from ..planning.profiles import Candidate, Setup
from ..schemas import names
from ..schemas.messages.host_steps import ApplyProfile, ProfileOutcome
from ..schemas.messages.procedures import ProfileReply, ProfileRequest
from ..schemas.settings import Settings
from ..schemas.tables import fleet, pools
from ..store.broker import brokers, drain_requests, host_state, profiles
from ..store.broker.reservations import batch_key
from ..store.db import Transaction, outbox
from ..store.shard import job_state
from .steps import Wait, condition, last_step, step

_MOST_CHOSEN_FROM = 1000
_POLL_WHILE_SWITCHING = 60.0


@last_step
def choose_hosts(tx: Transaction, settings: Settings, pool: str) -> Wait | list[str]:
    """Returns the keys of new switches, or none once every host has the pool's profile."""
    drain_requests.lock(tx)
    hosts = profiles.to_choose_from(tx, pool, _MOST_CHOSEN_FROM)
    switching = profiles.in_switch(tx, pool=pool)
    found = profiles.candidates(tx, {*hosts, *switching}, settings.suspect_after)
    entitlement = tx.get(fleet.Entitlement, pool)
    room = rules.batch_size(pool, entitlement.hosts_used if entitlement else 0)
    choice = rules.choose(
        pool,
        [each for each in found if each.name not in switching],
        drains.by_host(job_state.read_on(tx, hosts, volumes_only=True)),
        room=room - sum(rules.takes_room(each) for each in found if each.name in switching),
        keep=settings.keep_profile_for,
        now=tx.now,
    )
    ready = [each for each in found if each.name in choice.make_ready]
    tx.update(fleet.Host, [rules.made_ready(each.target, each.ownership) for each in ready])
    host_state.signal_jobs(tx, choice.make_ready)
    drain_requests.put(tx, rules.owner_of(pool), choice.requests)
    batches = {batch_key(tx, batch): batch for batch in choice.batches}
    for key, batch in batches.items():
        profiles.begin_switch(tx, pool, key, batch)
        # `ProfileRollout` starts the switch as its child. The signal is a fallback.
        tx.signal(names.PROFILE_SWITCH, key, after=outbox.REDELIVERY)
    if batches:
        return list(batches)
    if len(hosts) >= _MOST_CHOSEN_FROM:
        return Wait("more hosts are left", 0 if ready else rules.POLL)
    if choice.again is None and not switching:
        return []
    return Wait(
        f"{len(switching)} host(s) are being switched, and {len(hosts)} wait",
        choice.again or _POLL_WHILE_SWITCHING,
    )


def _hosts_of(tx: Transaction, settings: Settings, batch: str) -> list[Candidate]:
    """Locks and returns the switch's hosts, after removing those that no longer need it."""
    drain_requests.lock(tx)
    chosen_by = profiles.in_switch(tx, batch=batch)
    found = profiles.candidates(tx, chosen_by, settings.suspect_after)
    staying = [each for each in found if rules.stays_in_switch(each, chosen_by[each.name])]
    _leave(tx, batch, chosen_by.keys() - {each.name for each in staying})
    return staying


def _leave(tx: Transaction, batch: str, hosts: set[str]) -> None:
    if hosts:
        chosen_by = profiles.in_switch(tx, batch=batch)
        profiles.leave_switch(tx, {name: chosen_by[name] for name in hosts if name in chosen_by})


@condition
@step
def hosts_are_drained(tx: Transaction, settings: Settings, batch: str) -> Wait | None:
    """Only a host that runs tasks is drained, and such a host is alone in its switch."""
    hosts = _hosts_of(tx, settings, batch)
    if len(hosts) != 1 or not hosts[0].is_in_use:
        return None
    each, pool = hosts[0], hosts[0].ownership.profile_pool
    jobs = job_state.read_on(tx, [each.name])
    if rules.is_empty(each, jobs):
        return None
    present = each.host.drain_of(rules.owner_of(pool))
    if present and present.is_active and drains.needs_whole_jobs(each.name, present, jobs):
        jobs = job_state.read(tx, [job.job.name for job in jobs])
    others_wait = bool(profiles.to_choose_from(tx, pool, 1))
    request = rules.drain(
        each, f"{names.PROFILE_SWITCH}/{batch}", jobs, tx.now, others_wait=others_wait
    )
    drain_requests.put(tx, request.owner, {each.name: request})
    about = {"entitlement": pool, "host": each.name}
    if not request.is_active:
        why = f"{each.name} would not empty, so it gets {each.target.title} later"
        tx.record("profile.passed_over", f"{why}: {request.note}", **about)
        _leave(tx, batch, {each.name})
        return None
    if present is None or not present.is_active:
        tx.record(
            "profile.draining",
            f"{each.name} is being emptied to be given {each.target.title}",
            **about,
        )
        return Wait(f"{each.name} is being emptied", 0)
    obstacle = drains.obstacles(each.host, request, jobs, system_tasks=False)[0]
    return Wait(f"{each.name}: {obstacle.reason}", rules.POLL)


@last_step
def request_profile(tx: Transaction, settings: Settings, batch: str) -> Wait | list[ProfileRequest]:
    """Commits each request before it is sent. Returns none once no host is left in the switch."""
    hosts = _hosts_of(tx, settings, batch)
    jobs = drains.by_host(job_state.read_on(tx, [each.name for each in hosts]))
    requests, waits, occupied = [], [], set()
    for each in hosts:
        if not rules.is_empty(each, jobs.get(each.name, ())):
            # A task has been placed since the host was chosen, so the host needs a drain of its
            # own.
            occupied.add(each.name)
        elif why := rules.why_not_yet(each, jobs.get(each.name, ())):
            waits.append(f"{each.name}: {why}")
        else:
            spec = profiles.spec_of(tx, each.target.profile)
            setup, ownership = rules.request(
                each, tx.now, kernel_args=bool(spec and spec.kernel_args)
            )
            tx.upsert(pools.HostSetup, [setup])
            tx.update(fleet.Host, [ownership])
            request = ApplyProfile(generation=setup.generation, profile=spec, clear=setup.clear)
            requests.append(ProfileRequest(host=each.name, request=request))
    _leave(tx, batch, occupied)
    brokers.wake(tx, [each.host for each in requests], settings.route())
    return Wait(waits[0], rules.POLL) if waits and not requests else requests


def _record_replies(
    tx: Transaction, settings: Settings, replies: Sequence[ProfileReply]
) -> Iterator[Candidate]:
    """Records each reply and yields its host. A reply to an older request is ignored."""
    drain_requests.lock(tx)
    by_host = {reply.host: reply for reply in replies}
    for each in profiles.candidates(tx, by_host, settings.suspect_after):
        reply, setup = by_host[each.name], each.setup
        if (setup.state, setup.generation) == ("asked", reply.generation):
            setup = (
                rules.after_reply(setup, reply.outcome)
                if reply.outcome
                else rules.after_silence(setup, each.host, reply.silence)
            )
            tx.upsert(pools.HostSetup, [setup])
            yield replace(each, setup=setup)


@step
def note_progress(
    tx: Transaction, settings: Settings, batch: str, replies: list[ProfileReply]
) -> list[ProfileReply]:
    """For hosts that are still working or gave no answer. Returns those that count as failed."""
    setups = (each.setup for each in _record_replies(tx, settings, replies))
    return [_as_failure(each) for each in setups if each.silences >= rules.MOST_SILENCES]


def _as_failure(setup: Setup) -> ProfileReply:
    outcome = ProfileOutcome(state="failed", detail=setup.detail, private=setup.private)
    return ProfileReply(host=setup.host, generation=setup.generation, outcome=outcome)


@step
def mark_ready(
    tx: Transaction, settings: Settings, batch: str, replies: list[ProfileReply]
) -> None:
    """Tasks may start on these hosts again."""
    verified = list(_record_replies(tx, settings, replies))
    tx.update(fleet.Host, [rules.after_success(each) for each in verified])
    for each in verified:
        setup, pool = each.setup, each.ownership.profile_pool
        if setup.has_kernel_args:
            spec = profiles.spec_of(tx, setup.profile)
            kernel_args = bool(spec and spec.kernel_args)
            tx.upsert(pools.HostSetup, [rules.setup_after_success(each, kernel_args=kernel_args)])
        what = PoolProfile(setup.profile).title
        where = ", on a private copy of /proc/sys and /sys" if setup.private else ""
        cleared = ", and cleared away what its last user left" if setup.clear else ""
        tx.record(
            "profile.verified",
            f"{each.name} verified {what}{where}{cleared}",
            entitlement=None if pool == names.FREE_POOL else pool,
            host=each.name,
            data={"profile": setup.profile, "version": setup.version},
        )
    hosts = [each.name for each in verified]
    host_state.signal_jobs(tx, hosts)
    host_state.signal_handoffs(tx, hosts)
    _hosts_of(tx, settings, batch)


def _record_failure(tx: Transaction, setup: rules.Setup) -> None:
    host, profile = setup.host, setup.profile
    message = f"{rules.describe_switch(setup)} failed on {host}: {setup.detail}"
    tx.record("profile.failed", message, host=host)
    record = profiles.record_of(tx, setup)
    if failure := rules.judge_failure(setup, record, tx.now):
        profiles.save_failure(tx, setup, failure)
        if profile and failure.halts and not record.failures.halted:
            tx.record("profile.halted", profiles.failures_of(tx, profile).halted)
            tx.signal(names.PROFILE_ROLLOUT, profiles.users_of(tx, profile))


@step
def quarantine(
    tx: Transaction, settings: Settings, batch: str, replies: list[ProfileReply]
) -> None:
    """The profile failed and was rolled back on these hosts. It is not tried there again."""
    for each in _record_replies(tx, settings, replies):
        tx.update(fleet.Host, [rules.after_failure(each)])
        _record_failure(tx, each.setup)
        host_state.signal_jobs(tx, [each.name])
        if each.ownership.owner and not each.host.tenants:
            tx.signal(names.OFFER_HOSTS, each.ownership.owner)
    _hosts_of(tx, settings, batch)
