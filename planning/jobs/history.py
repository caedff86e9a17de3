"""Which revisions, rollouts and values of secrets may be deleted.

A revision stays while it is recent, in use, among the newest few, or among the newest few that were
rolled out successfully. So a revert always finds its default target, however many applies have
failed since. A rollout stays while it is recent or says how a revision that stays has fared.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class StoredRevision:
    number: int
    created_at: float
    renewed_by: int | None = None


@dataclass(frozen=True)
class StoredRollout:
    id: int
    revision: int
    state: str
    ended_at: float | None
    fallback_revision: int | None = None
    reverted_by: int | None = None


@dataclass(frozen=True)
class History:
    revisions: Sequence[StoredRevision]
    # Oldest first.
    rollouts: Sequence[StoredRollout]
    # The revisions that the job, its tasks, their operations and their attempts name.
    revisions_in_use: Collection[int | None] = ()
    rollouts_in_use: Collection[int | None] = ()


def expired(history: History, *, before: float, keep: int) -> tuple[list[int], list[int]]:
    """Returns the numbers of revisions and the ids of rollouts. Recent means not `before`."""
    latest = {each.revision: each for each in history.rollouts}
    outcomes = {each.revision: each for each in history.rollouts if each.state != "superseded"}
    needed = {
        each.id
        for each in history.rollouts
        if each.ended_at is None or each.ended_at >= before or each.id in history.rollouts_in_use
    }
    # A failed rollout is shown together with its revert.
    needed |= {each.id for each in history.rollouts if each.reverted_by in needed}

    numbers = sorted((each.number for each in history.revisions), reverse=True)
    good = [n for n in numbers if n in outcomes and outcomes[n].state == "succeeded"]
    # The highest number always stays, so that none is used twice.
    kept = {*numbers[: max(keep, 1)], *good[:keep], *history.revisions_in_use}
    kept |= {each.number for each in history.revisions if each.created_at >= before}
    for each in history.rollouts:
        kept |= {each.revision, each.fallback_revision} if each.id in needed else set()
    kept = _with_renewals(kept, {each.number: each.renewed_by for each in history.revisions})

    needed |= {each.id for each in (*latest.values(), *outcomes.values()) if each.revision in kept}
    return sorted(set(numbers) - kept), [r.id for r in history.rollouts if r.id not in needed]


def _with_renewals(kept: set[int | None], renewed_by: Mapping[int, int | None]) -> set[int | None]:
    """Adds the copies that have these revisions' specs and newer secrets."""
    while more := {renewed_by.get(number) for number in kept if number} - kept:
        kept = kept | more
    return kept


@dataclass(frozen=True)
class StoredValue:
    """One version of a secret."""

    name: str
    version: int
    created_at: float


def expired_values(
    values: Sequence[StoredValue], in_use: Collection[tuple[str, int]], *, before: float
) -> list[StoredValue]:
    """Those that were replaced `before`, unless a revision has their name and version `in_use`."""
    oldest_kept: dict[str, int] = {}
    for each in values:
        if each.created_at < before:
            oldest_kept[each.name] = max(each.version, oldest_kept.get(each.name, 0))
    return [
        each
        for each in values
        if each.version < oldest_kept.get(each.name, 0) and (each.name, each.version) not in in_use
    ]
