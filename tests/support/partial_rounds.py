"""Runs a partial round beside each whole one, whenever the store would, and compares the two."""

from collections import Counter
from dataclasses import replace

from opentwine.planning.gate import partial
from opentwine.planning.hosts import concerns_the_gate


class PartialRounds:
    def __init__(self):
        self.seen = Counter()
        self._bookmark = None

    def check(self, given, whole, result):
        state, part, planned = whole.before, None, None
        if self._bookmark and not self._was_signalled(state):
            part = partial.choose_part(self._bookmark, self._reported(state), given, state.now)
        if part:
            planned = partial.run_partial_round(_only(state, set(part.slots)), given, part)
            self.seen["partial round discarded"] += not planned
        if planned:
            assert _effects(*planned) == _effects(whole, result), "a partial round differs"
            self.seen["partial round"] += bool(part.left_out)
            self.seen["partial round that approved"] += bool(part.left_out and whole.after.approved)
            self._bookmark = partial.bookmark_after(planned[0], part)
        else:
            self._bookmark = partial.bookmark_after(whole)
        if self._bookmark:
            self._last, self._hosts = whole.after.draft(), _signalled_facts(whole.after)

    def after_allocation(self, state):
        """It sends the job no signal."""
        if self._bookmark:
            self._last = replace(state.draft(), attempts=self._last.attempts)

    def _was_signalled(self, state):
        rows_changed = any(
            getattr(state, rows) != getattr(self._last, rows)
            for rows in ("tasks", "operations", "placements", "cleanups", "volume_work")
        )
        return rows_changed or _signalled_facts(state) != self._hosts

    def _reported(self, state):
        before = self._last.attempts
        return [i for i, now in state.attempts.items() if concerns_the_gate(before[i], now)]


def _signalled_facts(state):
    """A job is not signalled for a heartbeat, nor for what other jobs do on its hosts."""
    unsignalled = {"seen_at": 0, "tenants": 0, "others_remain": False, "closed": "", "pool": None}
    return [repr(replace(host, **unsignalled)) for host in state.hosts.values()]


def _only(state, slots):
    placements = {key: each for key, each in state.placements.items() if key[0] in slots}
    cleanups = [each for each in state.cleanups if each.index in slots]
    hosts = {each.host for each in (*placements.values(), *cleanups)}
    return replace(
        state,
        tasks={i: each for i, each in state.tasks.items() if i in slots},
        attempts={i: each for i, each in state.attempts.items() if i in slots},
        operations={i: each for i, each in state.operations.items() if i in slots},
        placements=placements,
        cleanups=cleanups,
        hosts={name: state.hosts[name] for name in hosts},
    )


def _effects(changes, result):
    after = changes.after
    rows = (changes.tasks, changes.operations, changes.placements, changes.cleanups)
    return rows, after.job, after.rollout, after.revisions, after.begun, after.events, result
