"""A round of a large job reads only the slots that may act next, and misses no change."""

import pytest

from opentwine.activities import job_commands, job_control
from opentwine.planning import jobs
from opentwine.schemas import names
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.store.broker import health
from opentwine.store.db import outbox
from opentwine.store.shard import bookmarks, reports
from support.bare_region import BareRegion

COUNT = 100
_ROWS_READ = """SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
    WHERE relname IN ('tasks', 'attempts', 'operations', 'placements')"""


class Rollout(BareRegion):
    """A job in the middle of a rollout of one task at a time."""

    def begin(self, count, name="web"):
        update = {"max_unavailable": 1, "min_healthy": 0}
        fields = {"count": count, "resources": {"cpu": "10m", "memory": "16Mi"}, "update": update}
        self.apply(name, **fields)
        self.submit(name, env={"VERSION": "2"}, **fields)
        for _ in range(3):
            self.round(name)
            self.beat()

    def round(self, name="web"):
        """Returns the tasks that it starts. `rows_read` is PostgreSQL's own count."""

        class Counting:
            def of_shard(counting, shard):
                return counting

            def run(_, work, *arguments):
                with self.database.transaction() as tx:
                    before, result = tx.value(_ROWS_READ), work(tx, *arguments)
                    self.rows_read = tx.value(_ROWS_READ) - before
                return result

        result = job_control.round_for(Counting(), self.settings, RoundInput(job=name))
        return [each.index for start in result.starts for each in start.attempts]

    def report(self, index, **fields):
        query = "SELECT host, generation FROM tasks WHERE job = 'web' AND index = %(index)s"
        [(host, generation)] = self.sql(query, index=index)
        self._serial += 1
        report = {"job": "web", "index": index, "generation": generation, "serial": self._serial}
        beat = Heartbeat(host=host, agent_id=host, boot_id="1", attempts=[report | fields])
        self.run(reports.apply, [beat], {each.job for each in beat.attempts})


@pytest.fixture
def region(database, monkeypatch):
    region = Rollout(database, monkeypatch)
    for name in "abcd":
        region.add_host(name)
    return region


def test_a_step_of_a_rollout_reads_a_few_dozen_rows_of_thousands(region):
    region.begin(2000)
    region.run(lambda tx: tx.execute("ANALYZE"))
    for index in (3, 4):
        assert region.round() == [index]
        assert 0 < region.rows_read < 100
        region.beat()
    assert region.sql("SELECT updated FROM rollouts ORDER BY id") == [(2000,), (4,)]


def test_a_task_that_fails_far_down_the_queue_goes_first(region):
    region.begin(COUNT)
    region.report(80, state="running", healthy=False)
    assert region.round() == [80]


def test_a_report_that_comes_during_a_round_is_left_for_the_next(region):
    region.begin(COUNT)
    seen = region.run(bookmarks.read, "web")
    region.report(80, state="running", healthy=False)
    region.run(bookmarks.write, "web", seen, seen.bookmark)
    assert (seen.reported, region.run(bookmarks.read, "web").reported) == ([2], [80])
    assert region.run(bookmarks.read, "web").bookmark == seen.bookmark


def test_a_request_for_one_task_is_seen(region):
    region.begin(COUNT)
    region.run(job_commands.run, SYSTEM, "web", jobs.restart, 80)
    region.round()
    assert region.sql("SELECT cause FROM operations WHERE index = 80") == [("restart",)]


def test_a_silent_host_that_has_only_tasks_that_were_left_out_uses_up_the_budget(region):
    region.begin(COUNT)
    region.add_host("e")
    region.sql(
        "WITH t AS (UPDATE tasks SET host = 'e' WHERE index = 80) "
        "UPDATE placements SET host = 'e' WHERE index = 80 RETURNING 1"
    )
    region.run(health.set_state, ["e"], "suspect", "a test says so")
    assert region.round() == []


def test_the_rollout_goes_on_when_its_bookmark_is_lost(region):
    region.begin(COUNT)
    region.run(outbox.drop, names.JOB, "web")
    assert region.round() == [3]
    assert region.run(bookmarks.read, "web").bookmark


@pytest.mark.parametrize("report_first", [False, True])
def test_a_report_hides_no_other_signal_of_its_transaction(region, report_first):
    region.begin(COUNT)
    with region.database.transaction() as tx:
        signals = [lambda: tx.signal(names.JOB, "web"), lambda: tx.signal_slot(names.JOB, "web", 7)]
        for signal in reversed(signals) if report_first else signals:
            signal()
    assert region.run(bookmarks.read, "web").bookmark is None
