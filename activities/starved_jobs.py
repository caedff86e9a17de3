"""Looks for room for the jobs that wait for it. A job's workflow runs only once room is found."""

from contextlib import suppress

from ..planning.gate import room
from ..planning.placement import PartlyPlaced, retry_refused
from ..schemas import names
from ..schemas.messages.job_control import RoundInput, RoundResult
from ..schemas.settings import Settings
from ..store.broker.fleet_cache import FleetCache
from ..store.db import Database, Transaction
from ..store.directory import shards
from ..store.shard import job_changes, starved
from .job_control import load_job
from .placer import StoredPlacer

_JOBS_AT_A_TIME = 20


class StarvedJobs:
    def __init__(
        self, database: Database, settings: Settings, cache: FleetCache, shard: str
    ) -> None:
        self._database = database.of_shard(shard)
        self._settings, self._cache, self._shard = settings, cache, shard
        self._fleet_version: object = None
        self._fleet_changed_at = 0.0

    def retry(self) -> None:
        """Tries some of the jobs that are due, those that were refused longest ago first."""
        for _ in range(_JOBS_AT_A_TIME):
            given = self._database.run(self._next_job)
            if given is None:
                return
            # Another job has taken one of a gang's hosts. That changes the fleet, so a try follows.
            with suppress(PartlyPlaced):
                self._database.run(self._place, given)

    def _next_job(self, tx: Transaction) -> RoundInput | None:
        if (version := shards.fleet_changed_at(tx)) != self._fleet_version:
            self._fleet_version, self._fleet_changed_at = version, tx.now
        found = starved.claim_next(tx, self._shard, self._fleet_changed_at)
        return RoundInput(job=found[0], shard=self._shard, shard_epoch=found[1]) if found else None

    def _place(self, tx: Transaction, given: RoundInput) -> None:
        state = load_job(tx, self._settings, given)
        if isinstance(state, RoundResult):
            return
        if not room.starved(state):
            starved.unmark(tx, given.job)
            return
        placer = StoredPlacer(tx, self._cache, given.job)
        if changes := retry_refused(state, placer):
            job_changes.save(tx, changes, placer)
            tx.signal(names.JOB, given.job)
        else:
            placer.commit()  # It may have recalled a host for the job.
