"""Reads what the planner needs to know of hosts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...planning import maintenance as planner
from ...planning.maintenance import Rules, Sight, Turn
from ...schemas.job import JobSpec
from ...schemas.messages.maintenance_steps import KIND
from ...schemas.units import share_of
from ..db.database import Transaction
from ..recovery import holding
from ..shard.job_state import load_revisions

# For the slot `t`. A task on a host without an agent has no attempt.
_HEALTHY = """(t.serving AND (SELECT state FROM hosts WHERE name = t.host) = 'healthy'
    AND coalesce((SELECT healthy FROM attempts a WHERE (a.job, a.index, a.generation) =
    (t.job, t.index, t.generation)), true))"""


@dataclass(frozen=True)
class Volume:
    host: str
    job: str
    index: int
    movable: bool
    # Its task is meant to run, as opposed to a volume that was kept after a stop or a scale-in.
    in_use: bool
    budget: int

    @property
    def advice(self) -> str:
        return (
            f"the volume of {self.job}/{self.index} is not movable. To give up its data, run "
            f"`tw job replace {self.job} --task {self.index} --discard-volume`"
        )


def volumes_on(tx: Transaction, names: Collection[str]) -> list[Volume]:
    """A system task's volume is left out: it belongs to its host, and can go nowhere else."""
    rows = tx.rows(
        """SELECT p.host, p.job, p.index, t.revision, j.revision AS latest, j.count,
            t.role = 'regular' AND t.outcome IS NULL AS in_use,
            coalesce((t.request ->> 'discard')::boolean, false) AS discarded
        FROM placements p JOIN tasks t USING (job, index, host) JOIN jobs j ON j.name = p.job
        WHERE p.host = ANY(%(names)s) AND p.volume_id != 0 AND p.tenant ORDER BY 2, 3""",
        names=list(names),
    )
    numbers: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        numbers[row.job] |= {row.revision, row.latest}
    specs: dict[tuple[str, int], JobSpec] = {
        (job, number): revision.spec
        for job, wanted in numbers.items()
        for number, revision in load_revisions(tx, job, wanted).items()
    }
    volumes = []
    for row in rows:
        own, latest = specs[row.job, row.revision], specs[row.job, row.latest]
        movable = row.discarded or (own.movable and latest.movable)
        budget = share_of(latest.update.max_unavailable, row.count)
        in_use = row.in_use and latest.type == "service"
        volumes.append(Volume(row.host, row.job, row.index, movable, in_use, budget))
    return volumes


def survey(
    tx: Transaction, turns: Sequence[Turn], rules: Rules
) -> tuple[dict[str, Sight], dict[str, int]]:
    """Each host, and the `max_unavailable` of each job that has tasks which would stay there."""
    names = [turn.host for turn in turns]
    sights = {
        name: Sight(*facts)
        for name, *facts in tx.tuples(
            "SELECT name, state, state_since, fenced, kind = 'inventory', coalesce(seen_at, 0), "
            "coalesce(profile_fault, '') FROM hosts LEFT JOIN beats ON host = name "
            "WHERE name = ANY(%(names)s)",
            names=names,
        )
    }
    volumes = volumes_on(tx, names)
    budgets = {volume.job: volume.budget for volume in volumes}
    _foresee(sights, volumes, budgets, rules)
    begun = [turn for turn in turns if turn.state != "waiting"]
    _find_obstacles(tx, {turn.host: sights[turn.host] for turn in begun}, volumes, rules)
    down = _still_down(tx, {task for turn in begun for task in turn.awaited}, rules)
    for turn in begun:
        sights[turn.host].down = [task for task in turn.awaited if task in down]
    return sights, budgets


def _foresee(
    sights: dict[str, Sight], volumes: Sequence[Volume], budgets: dict[str, int], rules: Rules
) -> None:
    stays: dict[str, Counter[str]] = defaultdict(Counter)
    for volume in volumes:
        sight = sights[volume.host]
        if rules.destroys_state and not volume.movable:
            sight.blocker = sight.blocker or volume.advice
        elif not rules.destroys_state and volume.in_use:
            stays[volume.host][volume.job] += 1
    for name, jobs in stays.items():
        sights[name].stays = jobs
        for job, count in jobs.items():
            if count > budgets[job] and not rules.overdue:
                sights[name].blocker = (
                    f"{count} task(s) of job {job} would be down with it, and that job's "
                    f"max_unavailable is {budgets[job]}"
                )
    for name, sight in sights.items():
        sight.blocker = planner.unreachable(name, sight, rules) or sight.blocker


def _find_obstacles(
    tx: Transaction, sights: dict[str, Sight], volumes: Sequence[Volume], rules: Rules
) -> None:
    worst: dict[str, tuple[int, str]] = {}

    def obstruct(host: str, rank: int, sentence: str) -> None:
        sights[host].remaining += 1
        worst[host] = min(worst.get(host, (rank, sentence)), (rank, sentence))

    if why := sights and holding.why_fleet_is_held(tx):
        for host in sights:
            obstruct(host, -1, why)
    stuck = {(v.host, v.job, v.index): v for v in volumes if rules.destroys_state and not v.movable}
    for slot in tx.rows(
        """SELECT p.host, p.job, p.index, p.tenant, p.volume_id != 0 AND p.tenant AS has_volume,
            p.shape = '' OR coalesce(hold.id = ANY(p.cleared_for), false) AS cleared,
            o.state, o.reason, j.gate_reason, j.controller_fault
        FROM placements p JOIN jobs j ON j.name = p.job
        LEFT JOIN holds hold ON (hold.host, hold.owner) = (p.host, %(owner)s)
            AND hold.phase != 'ended'
        LEFT JOIN operations o ON (o.job, o.index) = (p.job, p.index) AND o.outcome IS NULL
        WHERE p.host = ANY(%(names)s)""",
        names=list(sights),
        owner=f"{KIND}/{rules.name}",
    ):
        if volume := stuck.get((slot.host, slot.job, slot.index)):
            obstruct(slot.host, 0, volume.advice)
        elif not slot.cleared or (slot.has_volume and rules.destroys_state):
            sights[slot.host].emptying |= slot.state == "stopping"
            obstruct(slot.host, *_why_still_there(slot))
    for host, job, index, may_run in tx.tuples(
        "SELECT host, job, index, may_run FROM leftovers WHERE host = ANY(%(names)s)",
        names=list(sights),
    ):
        sight = sights[host]
        # Once the host is wiped or retired, nobody could confirm that they are gone.
        if (may_run and not sight.fenced) or (rules.destroys_state and not sight.silent):
            obstruct(host, 4, f"{job}/{index}: waits for the host to clear it away")
    for host, (_, sentence) in worst.items():
        others = sights[host].remaining - 1
        sights[host].obstacle = sentence + (f" (and {others} more)" if others else "")


def _why_still_there(slot: Any) -> tuple[int, str]:
    """With a rank: the lowest is the likeliest to need a person."""
    ready = slot.state == "pending" and not slot.reason
    reason = (slot.controller_fault or slot.gate_reason) if ready else slot.reason
    rank = 3 if not slot.tenant else 1 if slot.state == "pending" and reason else 2
    return rank, f"{slot.job}/{slot.index}: {reason or 'waits for it to leave'}"


def healthy_tasks(tx: Transaction, names: Collection[str]) -> dict[str, list[str]]:
    return dict(
        tx.tuples(
            "SELECT host, array_agg(job || '/' || index ORDER BY job, index) FROM placements p "
            "JOIN tasks t USING (job, index, host) WHERE host = ANY(%(names)s) "
            f"AND (SELECT type FROM jobs WHERE name = job) != 'batch' AND {_HEALTHY} GROUP BY host",
            names=list(names),
        )
    )


def _still_down(tx: Transaction, tasks: Collection[str], rules: Rules) -> set[str]:
    """A task that another hold keeps down is that hold's concern."""
    slots = [task.split("/") for task in tasks]
    return set(
        tx.values(
            f"""SELECT job || '/' || index FROM unnest(%(jobs)s::text[], %(indexes)s::int[])
                awaited(job, index) JOIN tasks t USING (job, index)
            WHERE t.role = 'regular' AND NOT {_HEALTHY} AND NOT EXISTS (
                SELECT FROM holds WHERE host = t.host AND phase IN ('draining', 'handed_over')
                AND owner != %(owner)s)""",
            jobs=[job for job, _ in slots],
            indexes=[int(index) for _, index in slots],
            owner=f"{KIND}/{rules.name}",
        )
    )
