"""Maintenances, as their planner leads them. What they threaten a host with is really done."""

from collections import Counter
from dataclasses import replace

from opentwine.planning import maintenance as planner
from opentwine.planning.maintenance import OVER, UNDER_WAY, Rules, Sight, Turn

_PATIENCE, _WORK_SECONDS = 12, 3
_DRAINS = ("draining", "handed_over")


class Maintenances:
    """One at a time, as those that share hosts queue."""

    def __init__(self, region):
        self.region = region
        self.turns, self.rules = [], None
        self._went_missing = set()
        self._progress_at, self._single_file, self._domain = 0, False, None

    def begin(self, _):
        region, pick = self.region, self.region.random.choice
        if self.turns:
            return None
        self.rules = Rules(
            f"work-{region.now:.0f}",
            region.now,
            _PATIENCE,
            impact=pick(["network", "runtime_state", "runtime_state", "full_state"]),
            max_parallel=pick([1, 2, 3]),
            run="work",
            duration=_WORK_SECONDS,
            deadline=pick([None, None, region.now + 20]),
        )
        for name in sorted(region.random.sample(sorted(region.hosts), pick([1, 3, 7]))):
            host = region.hosts[name]
            domain = planner.fault_domain(host.datacenter, host.power_domain, host.rack)
            self.turns.append(Turn(name, domain, since=region.now))
        self._sync_holds()
        return self.rules

    def steer(self, _):
        if self.turns and not self.rules.cancelling:
            held, cancelling = self.region.random.choice(
                [(True, False), *[(False, False)] * 2, (False, True)]
            )
            self.rules = replace(self.rules, held=held)
            if cancelling:
                self.cancel()
        return self.rules

    def cancel(self):
        self.rules = replace(self.rules, held=False, cancelling=True)
        for turn in self.turns:
            if turn.state == "waiting":
                turn.become("cancelled", self.region.now)

    def heal(self):
        self.rules = self.rules and replace(self.rules, held=False)

    def step(self):
        if not self.turns:
            return
        region, before = self.region, [(turn.state, turn.remaining) for turn in self.turns]
        self.rules = replace(self.rules, now=region.now)
        rules = replace(self.rules, max_parallel=1) if self._single_file else self.rules
        sights = {turn.host: self._sight(turn) for turn in self.turns}
        for turn in self.turns:
            self._advance(turn, sights[turn.host], rules)
        for turn in planner.gridlocked(self.turns, sights, rules, self._progress_at):
            turn.become("waiting", region.now)
            self._single_file, rules = True, replace(rules, max_parallel=1)
            region.seen["gridlock broken"] += 1
        self._sync_holds()
        if not rules.held:
            self._choose(sights, rules)
        self._sync_holds()
        if before != [(turn.state, turn.remaining) for turn in self.turns]:
            self._progress_at = region.now
        if all(turn.state in OVER for turn in self.turns):
            self.turns, self._single_file = [], False

    def _advance(self, turn, sight, rules):
        region, was = self.region, turn.state
        if was == "away" and region.now >= turn.since + _WORK_SECONDS:
            turn.worked = True
            region.reconnect(turn.host)
        planner.advance(turn, sight, rules)
        if turn.state == "missing":
            self._went_missing.add(turn.host)
        if was == "draining" and turn.state == "away":
            self._do_the_work(turn.host)
        region.seen["host maintained"] += was != "done" == turn.state

    def _do_the_work(self, name):
        region, impact = self.region, self.rules.impact
        hit = region.unexcused_on(name)
        assert not hit, f"{name} was handed over with {hit} still running"
        if impact == "full_state":
            assert not region.machines[name].volumes, f"{name} was wiped with a volume on it"
        region.cut_off(name, power_off=impact != "network")
        self._single_file = False

    def _choose(self, sights, rules):
        region = self.region
        waiting = [turn for turn in self.turns if turn.state == "waiting"]
        begun = [turn for turn in self.turns if turn.state not in ("waiting", *OVER)]
        budgets = {name: job.state.max_unavailable for name, job in region.jobs.items()}
        for turn in planner.choose(waiting, begun, sights, budgets, rules, self._domain):
            turn.become("draining", region.now)
            self._went_missing.discard(turn.host)
            self._domain = turn.domain
            turn.awaited = [
                f"{name}/{task.index}"
                for name, job in region.jobs.items()
                for task in job.state.tasks.values()
                if task.host == turn.host
                and job.state.spec.type != "batch"
                and job.state.is_healthy(task)
            ]

    @property
    def _owner(self):
        return f"maintenance/{self.rules.name}"

    def _sync_holds(self):
        region, rules = self.region, self.rules
        for turn in self.turns:
            phase, hold = (
                planner.hold_phase(turn.state, rules),
                region.hold_of(turn.host, self._owner),
            )
            if hold:
                region.end_hold(turn.host, hold)
            if phase == "ended":
                continue
            if not hold or (hold.phase in _DRAINS and phase not in _DRAINS):
                hold = region.hold(turn.host, impact=rules.impact)
                region.end_hold(turn.host, hold)
            deadline = None if rules.held else rules.deadline
            hold = replace(hold, owner=self._owner, phase=phase, deadline=deadline)
            region.hosts[turn.host].holds.append(hold)

    def _sight(self, turn):
        region, rules, host = self.region, self.rules, self.region.hosts[turn.host]
        state = "lost" if host.lost else "suspect" if host.silent else "healthy"
        sight = Sight(state, host.seen_at, host.fenced, seen_at=host.seen_at, stays=Counter())
        hold = region.hold_of(turn.host, self._owner)
        for job, placement in region.placements_on(turn.host):
            task = job.state.tasks[placement.index]
            has_volume = placement.volume_id and task.host == turn.host
            if has_volume and not rules.destroys_state and task.role == "regular":
                sight.stays[job.state.job.name] += 1
            elif has_volume and rules.destroys_state and not job.state.may_move(task):
                sight.blocker = "a volume cannot move"
            cleared = not placement.shape or (hold and hold.id in placement.cleared_for)
            if not cleared or (placement.volume_id and rules.destroys_state):
                op = job.state.operations.get(placement.index)
                sight.remaining += 1
                sight.emptying |= op is not None and op.state == "stopping"
        for each in region.leftovers_on(turn.host):
            unconfirmed = each.may_run and not host.fenced
            sight.remaining += unconfirmed or (rules.destroys_state and not host.silent)
        if region.crowded(turn.host) and not rules.destroys_state and not rules.overdue:
            sight.blocker = "more tasks would be down than their budget allows"
        sight.blocker = planner.unreachable(turn.host, sight, rules) or sight.blocker
        sight.down = [task for task in turn.awaited if self._is_down(*task.split("/"))]
        return sight

    def _is_down(self, job, index):
        state = self.region.jobs[job].state
        task = state.tasks.get(int(index))
        if not task or task.role != "regular" or state.is_healthy(task):
            return False
        holds = state.host_of(task).holds if task.host else ()
        return not any(hold.drains and hold.owner != self._owner for hold in holds)

    def check(self):
        busy = [t for t in self.turns if t.state in UNDER_WAY and t.host not in self._went_missing]
        assert not busy or len(busy) <= self.rules.max_parallel, "max_parallel is passed"
        assert len({turn.domain for turn in busy}) <= 1, "two fault domains are worked on at once"

    def unfinished(self):
        """A host that is known to get stuck may wait for a person, and hold up those behind it."""
        if any(turn.state == "draining" and self._is_hopeless(turn) for turn in self.turns):
            return []
        return [f"{t.host} stays {t.state}: {t.reason}" for t in self.turns if t.state not in OVER]

    def _is_hopeless(self, turn):
        return bool(self._sight(turn).blocker)
