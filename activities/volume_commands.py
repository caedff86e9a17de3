"""What users and agents ask of the server about volumes."""

from ..planning.gate.state import JobState
from ..planning.records import VolumeWork
from ..planning.volumes import actions, commands, sizes
from ..planning.volumes.backups import why_no_repository
from ..schemas.access import Caller
from ..schemas.errors import Conflict, NotFound
from ..schemas.messages.volumes import Instructions, InstructionsRequest, Offer, UsageReport
from ..schemas.settings import Settings
from ..store.broker import host_state, reported_events, volume_use
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import job_state, launches, secrets, volume_work
from . import job_commands

# It is no secret, so that you can open a dev stack's repository with restic yourself.
_DEV_PASSWORD = "dev"


def repository_name(tx: Transaction, settings: Settings, entitlement: str) -> str | None:
    if own := volume_work.repository_of(tx, entitlement):
        return own.repository
    return str(settings.dev_backups / entitlement) if settings.dev_backups else None


def move(tx: Transaction, caller: Caller, job: str, index: int, to: str) -> list[int]:
    job_commands.lock(tx, caller, job)
    host = host_state.load(tx.region, [to], float("inf")).get(to)
    if host is None:
        raise NotFound(f"there is no host {to}")
    return job_commands.run(tx, caller, job, commands.move, index, host)


def back_up(
    tx: Transaction, caller: Caller, settings: Settings, job: str, index: int | None
) -> list[int]:
    entitlement = job_commands.lock(tx, caller, job).entitlement
    repository = repository_name(homes.of_job(tx, job), settings, entitlement)
    if repository is None:
        raise Conflict(why_no_repository(entitlement))
    return job_commands.run(tx, caller, job, commands.back_up, index, repository)


def restore(tx: Transaction, caller: Caller, job: str, index: int, backup: str | None) -> list[int]:
    job_commands.lock(tx, caller, job)
    backups = volume_work.backups_of(homes.of_job(tx, job), job)
    return job_commands.run(tx, caller, job, commands.restore, index, backup, backups)


def instructions(tx: Transaction, settings: Settings, call: InstructionsRequest) -> Instructions:
    """A host gets them only for the action that it should be running now."""
    launches.require_agent(tx, call.host, call.agent_id)
    tx = homes.of_job(tx, call.job)
    for state in job_state.read_slots(tx, [(call.job, call.index)]):
        for work in state.open_work():
            if actions.is_current(call.job, work, call):
                describe = _for_move if work.kind == "move" else _for_restic
                return describe(tx, settings, state, work)
    raise Conflict("this work is no longer wanted")


def _for_move(
    tx: Transaction, settings: Settings, state: JobState, work: VolumeWork
) -> Instructions:
    is_last = work.phase == "finishing"
    return Instructions(
        volumes=list(state.spec_of(state.tasks[work.index]).volumes),
        token=volume_work.token_of(tx, state.job.name, work.id),
        source_address=state.hosts[work.host].address,
        offer=Offer.model_validate(work.offer) if work.offer else None,
        changed_since=work.changed_since,
        is_last=is_last,
        # The task is down during the last copy, so that one goes at full speed.
        bytes_per_second=0 if is_last else settings.volume_copy_rate,
    )


def _for_restic(
    tx: Transaction, settings: Settings, state: JobState, work: VolumeWork
) -> Instructions:
    env = {"RESTIC_REPOSITORY": work.repository, "RESTIC_PASSWORD": _DEV_PASSWORD}
    if own := volume_work.repository_of(tx, work.entitlement):
        env |= {
            variable: secrets.read_latest(tx, settings.secret_key, work.entitlement, name)
            for variable, name in own.secrets.items()
        }
    elif not settings.dev_backups:
        raise Conflict(why_no_repository(work.entitlement))
    before = [each.before for each in state.spec.backups.values() if each.before]
    expired = volume_work.expired_snapshots(tx, state.job.name, work)
    return Instructions(
        volumes=work.volumes,
        old_volume_id=work.volume_id if work.host == work.to_host else None,
        restic_env=env,
        before=[list(each) for each in dict.fromkeys(map(tuple, before))],
        snapshots=expired if work.action == "forget" else [work.snapshot],
    )


def note_usage(tx: Transaction, report: UsageReport) -> None:
    states = job_state.read_slots(tx, {(each.job, each.index) for each in report.volumes})
    known = volume_use.too_large_on(tx, report.host)
    too_large, events = sizes.excess(report, states, known)
    volume_use.replace(tx, report, too_large)
    tx.record_all(events)
    reported_events.limit(tx)
