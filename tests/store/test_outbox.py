"""A commit always reaches its workflow, and a busy workflow is not flooded."""

import pytest

from opentwine.activities import rollouts
from opentwine.schemas.messages.steps import StepCall
from opentwine.store.db import outbox
from support.bare_region import BareRegion

KIND, KEY = "maintenance", "patch"


@pytest.fixture
def region(database, monkeypatch):
    return BareRegion(database, monkeypatch)


def wake(region):
    region.run(lambda tx: tx.signal(KIND, KEY))


def signals(region):
    return [due.key for due in region.run(outbox.claim_due, "shard-1")]


def test_changes_before_a_look_share_one_signal(region):
    wake(region)
    assert signals(region) == [KEY]
    wake(region)
    assert signals(region) == []


def test_a_lost_signal_is_sent_again(region):
    wake(region)
    signals(region)
    region.wait(outbox.REDELIVERY + 1)
    assert signals(region) == [KEY]


@pytest.mark.parametrize("changed_meanwhile", [False, True])
def test_only_a_look_that_saw_everything_ends_the_wake(region, changed_meanwhile):
    wake(region)
    signals(region)
    stamp = region.run(outbox.begin_step, KIND, KEY)
    if changed_meanwhile:
        wake(region)
    region.run(outbox.end_step, KIND, KEY, stamp, None)
    region.wait(3600)
    assert signals(region) == ([KEY] if changed_meanwhile else [])


def test_a_step_that_was_overtaken_does_not_remove_a_later_entry(region):
    late, prompt = (region.run(outbox.begin_step, KIND, KEY) for _ in range(2))
    region.run(outbox.end_step, KIND, KEY, prompt, None)
    wake(region)
    region.run(outbox.end_step, KIND, KEY, late, None)
    region.wait(3600)
    assert signals(region) == [KEY]


def test_nor_does_a_report_that_was_overtaken(region):
    wake(region)
    stamps = region.run(outbox.claim_kind, KIND, 1)
    region.run(outbox.finish_kind, KIND, stamps)
    wake(region)
    region.run(outbox.finish_kind, KIND, stamps)
    assert list(region.run(outbox.claim_kind, KIND, 1)) == [KEY]


def test_a_workflow_that_misses_its_own_timer_is_started_again(region):
    region.run(outbox.end_step, KIND, KEY, region.run(outbox.begin_step, KIND, KEY), 600)
    region.wait(590)
    assert signals(region) == []
    region.wait(20 + outbox.REDELIVERY)
    assert signals(region) == [KEY]


def test_a_change_that_is_rolled_back_wakes_nobody(region):
    with region.database.transaction() as tx, tx.dry_run():
        tx.signal(KIND, KEY)
    assert signals(region) == []


def test_a_rollouts_entry_is_removed_by_the_step_that_finds_it_ended(region):
    region.add_host("a")
    region.submit("web", update={"min_healthy": 0})
    entries = "SELECT key FROM outbox WHERE kind = 'rollout'"
    ((key,),) = region.sql(entries)
    call = StepCall(kind="rollout", key=key)
    assert rollouts.all_tasks_updated.run(region.database, region.settings, call).wait
    assert region.sql(entries) == [(key,)]
    region.settle()
    assert rollouts.all_tasks_updated.run(region.database, region.settings, call).wait is None
    assert region.sql(entries) == []
