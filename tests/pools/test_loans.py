"""Lending and recalling hosts, on the real store and gate."""

from datetime import UTC, datetime

import pytest

from opentwine.activities import entitlements, job_commands, lending
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import BadInput

WHOLE_HOST = {"resources": {"cpu": 10}}
BATCH = {"entitlement": "research", "type": "batch", "stop": {"timeout": "5s"}, **WHOLE_HOST}
STUBBORN = {"controller": {"name": "stubborn"}}


def lend(region, hosts, *, web=None, **terms):
    """`shop` has had every host, and now uses none."""
    region.add_hosts(hosts)
    region.define("fast", 1111)
    region.define("bulk", 2222)
    terms = {"recall_deadline": "30s"} | terms
    region.entitle("shop", profile="fast", quota={"hosts": hosts}, lend=terms)
    region.entitle("research", profile="bulk", opportunistic=True)
    region.apply("web", entitlement="shop", count=hosts, **WHOLE_HOST)
    region.apply("web", entitlement="shop", count=0, **web or WHOLE_HOST)
    region.controller = lambda request: []
    region.starts.clear()
    region.applied.clear()


def scale(region, count):
    region.run(job_commands.run, SYSTEM, "web", job_rules.scale, count)


def lent(region):
    return region.where("lent_to = 'research'")


def failures(region):
    return {count for (count,) in region.sql("SELECT failures FROM tasks WHERE job = 'train'")}


def test_a_lender_keeps_the_hosts_that_it_empties_and_takes_them_back_without_ceremony(region):
    lend(region, 3, keep_hosts=1)
    shop = region.entitlement("shop")
    assert (shop.hosts_used, shop.hosts_offered) == (3, 2)
    region.apply("other")
    assert "belong to other entitlements" in region.status("other").waiting

    scale(region, 1)
    region.settle()
    assert region.entitlement("shop").hosts_offered == 1
    scale(region, 3)
    region.settle()
    assert (len(region.places("web")), region.applied) == (3, [])


def test_kept_hosts_and_hosts_with_a_volume_are_never_lent(region):
    lend(region, 3, keep_hosts=1)
    region.apply("db", entitlement="shop", volumes={"data": {"path": "/data"}})
    with_data = region.places("db")
    region.run(job_commands.run, SYSTEM, "db", job_rules.stop)
    region.apply("train", count=3, **BATCH)
    assert len(lent(region)) == 1 and lent(region) != with_data
    assert "it runs only on lent hosts" in region.status("train").waiting


def test_the_owner_has_its_hosts_by_the_deadline_though_the_borrowers_controller_refuses(region):
    lend(region, 3)
    region.apply("train", count=3, **BATCH, **STUBBORN)
    assert sorted(region.applied) == [(host, "bulk", True) for host in region.hosts]
    scale(region, 2)
    region.settle()
    assert "to come back from a loan" in region.status("web").waiting
    notice = region.requests[-1].pending
    assert [(op.cause, op.deadline is not None) for op in notice] == [("recall", True)] * 2

    region.until(lambda: len(region.places("web")) == 2)
    for loan in region.entitlement("shop").loans:
        if loan.recalled_at:
            # The five seconds of grace come out of the thirty.
            assert 25 <= (loan.ended_at - loan.recalled_at).total_seconds() <= 30
    assert [(job, knob) for job, _, knob in region.starts] == [("train", 2222)] * 3 + [
        ("web", 1111)
    ] * 2
    assert sorted(region.applied[3:]) == [(host, "fast", True) for host in region.places("web")]
    assert (len(region.places("train")), failures(region)) == (1, {0})

    scale(region, 0)
    region.until(lambda: len(region.places("train")) == 3)


def test_only_as_many_hosts_are_recalled_as_the_waiting_jobs_need_together(region):
    lend(region, 4, web={"resources": {"cpu": 2}})
    region.apply("train", count=4, **BATCH, **STUBBORN)
    scale(region, 4)
    region.pass_time(5)
    assert len(region.where("closed = 'recalled'")) == 1
    region.apply("small", entitlement="shop", resources={"cpu": 2})
    assert len(region.where("closed = 'recalled'")) == 1
    region.apply("large", entitlement="shop", resources={"cpu": 6})
    assert len(region.where("closed = 'recalled'")) == 2


def test_nothing_is_recalled_for_a_task_that_no_lent_host_would_take(region):
    lend(region, 1)
    region.apply("train", **BATCH)
    region.apply("huge", entitlement="shop", resources={"cpu": 11})
    region.apply("gang", entitlement="shop", type="batch", gang=True, count=2, **WHOLE_HOST)
    assert (region.events("loan.recalled"), region.places("train")) == ([], ["host-1"])


def test_idle_hosts_that_are_no_use_to_a_job_do_not_use_up_its_quota(region):
    lend(region, 1)
    region.add_hosts(1, cpu_milli=20_000)
    region.apply("huge", entitlement="shop", resources={"cpu": 11})
    region.until(lambda: region.places("huge"))
    assert region.where("owner = 'shop'") == ["host-2"]


def test_a_gang_is_evicted_as_a_whole_and_uses_up_no_retry(region):
    lend(region, 3)
    region.apply("train", count=3, gang=True, retries=0, **BATCH)
    scale(region, 1)
    region.until(lambda: region.places("web") and not lent(region))
    assert (region.places("train"), failures(region)) == ([], {0})
    scale(region, 0)
    region.until(lambda: len(region.places("train")) == 3)


def test_a_free_host_on_loan_is_recalled_when_an_entitlement_finds_no_other_room(region):
    region.add_hosts(3)
    region.entitle("research", opportunistic=True)
    region.apply("train", count=2, **BATCH)
    assert (len(lent(region)), region.where("owner IS NOT NULL")) == (2, [])
    region.apply("web", **WHOLE_HOST)
    assert region.events("loan.recalled") == []

    scale(region, 2)
    region.until(lambda: len(region.places("web")) == 2)
    assert len(lent(region)) == 1
    # The profiles are the same, but the borrower's leftovers have to go.
    assert [(profile, clear) for _, profile, clear in region.applied] == [(None, True)]


def test_a_host_that_is_recalled_for_nothing_goes_back_to_the_free_pool(region):
    region.add_hosts(1)
    region.entitle("research", opportunistic=True)
    region.controller = lambda request: []
    region.apply("train", **BATCH, **STUBBORN)
    region.apply("web")
    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    region.controller = lambda request: [op.id for op in request.pending]
    region.until(lambda: not lent(region))
    region.until(lambda: lent(region), 90)
    assert region.where("owner IS NOT NULL") == []


@pytest.mark.parametrize("named", ["shop", "research"])
def test_what_an_operator_recalls_is_not_lent_again_for_a_while(region, named):
    lend(region, 1)
    region.apply("train", **BATCH)
    assert region.run(lending.recall_all, SYSTEM, named, keep_for=20) == ["host-1"]
    region.until(lambda: region.host("host-1").profile == "fast")
    assert (lent(region), region.knob("host-1")) == ([], 1111)
    assert region.until(lambda: lent(region)) > 15


def test_a_second_recall_only_brings_the_deadline_forward(region):
    lend(region, 1, recall_deadline="1h")
    region.apply("train", **BATCH, **STUBBORN)
    for within in (None, 10, 600):
        region.run(lending.recall_all, SYSTEM, "shop", within=within)
    assert region.until(lambda: not lent(region)) <= 10


def test_a_stop_that_began_before_the_recall_is_cut_short_at_the_deadline(region):
    lend(region, 1, recall_deadline="10s")
    region.apply("train", **BATCH | {"stop": {"timeout": "1h"}})
    region.lingering.add("train")
    region.run(job_commands.run, SYSTEM, "train", job_rules.stop)
    region.settle()
    region.run(lending.recall_all, SYSTEM, "shop")
    region.until(lambda: not lent(region), 15)
    (loan,) = region.entitlement("shop").loans
    assert loan.ended_at >= loan.deadline


def test_a_borrowers_task_that_is_still_proving_its_health_does_not_delay_a_recall(region):
    lend(region, 1, recall_deadline="10s")
    region.apply("cache", entitlement="research", update={"min_healthy": "5m"})
    assert region.run(lending.recall_all, SYSTEM, "shop") == ["host-1"]
    region.until(lambda: not lent(region), 15)


def test_a_forecast_counts_the_idle_hosts_and_those_on_their_way_back(region):
    lend(region, 4)
    region.apply("train", count=3, **BATCH, **STUBBORN)
    assert len(region.run(lending.recall_for, "shop", 2, "a peak is near")) == 1
    assert region.run(lending.recall_for, "shop", 2, "a peak is near") == []
    region.pass_time(45)
    assert len(lent(region)) == 2
    assert len(region.where("lent_to IS NULL AND NOT offered AND ready AND profile = 'fast'")) == 2


def test_hosts_are_lent_only_within_the_window(region):
    region.wait(60 - region.now % 60)
    opens, closes = (datetime.fromtimestamp(region.now + s, UTC) for s in (60, 120))
    lend(region, 1, window=f"{opens:%H:%M}-{closes:%H:%M}")
    region.apply("train", **BATCH)
    region.until(lambda: lent(region))
    region.until(lambda: not lent(region), 90)
    region.pass_time(10)
    (loan,) = region.entitlement("shop").loans
    assert (loan.started_at.minute, loan.recalled_at.minute) == (opens.minute, closes.minute)
    assert (loan.reason, loan.state) == ("the lending window closed", "ended")


def test_a_borrowers_volume_neither_blocks_a_recall_nor_survives_it(region):
    lend(region, 2)
    with pytest.raises(BadInput, match="a recall deletes their volumes"):
        region.submit("train", **BATCH, volumes={"data": {"path": "/data"}})
    scratch = {"volumes": {"data": {"path": "/data", "movable": True}}}
    region.apply("train", **BATCH, **scratch)
    region.apply("cache", entitlement="research", **WHOLE_HOST, **scratch)
    region.finish("train")
    assert lent(region) == region.hosts
    scale(region, 2)
    region.until(lambda: len(region.places("web")) == 2)
    assert sorted(region.deleted_volumes) == region.hosts


def test_lost_hosts_that_are_idle_or_lent_give_their_place_in_the_quota_up(region):
    lend(region, 2)
    region.apply("train", **BATCH)
    for host in region.hosts:
        region.lose(host)
    region.until(lambda: region.entitlement("shop").hosts_used == 0, 90)


def test_an_entitlement_that_shrinks_stops_lending_or_goes_gives_its_spare_hosts_up(region):
    lend(region, 4)
    region.apply("train", count=2, **BATCH)
    region.entitle("shop", quota={"hosts": 3}, profile="fast", lend={})
    assert (region.entitlement("shop").hosts_used, len(lent(region))) == (3, 2)
    region.entitle("shop", profile="fast")
    region.until(lambda: region.entitlement("shop").hosts_used == 0)

    region.run(job_commands.run, SYSTEM, "train", job_rules.delete)
    region.entitle("shop", lend={})
    region.apply("web", entitlement="shop")
    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    region.settle()
    assert region.entitlement("shop").hosts_offered == 1
    region.run(entitlements.delete_entitlement, SYSTEM, "shop")
    assert region.where("owner IS NOT NULL") == []
    region.entitle("shop")
    assert region.entitlement("shop").loans == []


def test_host_hours_are_recorded_for_lender_and_borrower(region):
    lend(region, 2)
    region.apply("train", **BATCH)
    region.wait(3600)
    region.finish("train")
    region.wait(3600)
    shop, research = (region.entitlement(name).host_hours for name in ("shop", "research"))
    assert (shop.held, shop.lent, shop.borrowed) == pytest.approx((4, 1, 0), abs=0.1)
    assert (research.held, research.lent, research.borrowed) == pytest.approx((1, 0, 1), abs=0.1)


@pytest.mark.parametrize("crash", ["after each commit", "of the workflows, every few steps"])
def test_a_crash_at_any_step_of_a_handoff_leaves_the_host_with_one_user(region, crash):
    lend(region, 1, recall_deadline="10s")
    region.crashing = crash == "after each commit"
    steps = iter(range(10_000))

    def runs(job):
        if not region.crashing and next(steps) % 3 == 0:
            region.lose_workflows()
        return region.places(job)

    region.submit("train", **BATCH, **STUBBORN)
    region.until(lambda: runs("train"), 300)
    scale(region, 1)
    region.until(lambda: runs("web"), 300)
    assert list(dict.fromkeys(region.starts)) == [
        ("train", "host-1", 2222),
        ("web", "host-1", 1111),
    ]
    assert [loan.state for loan in region.entitlement("shop").loans] == ["ended"]
    assert (region.places("train"), failures(region)) == ([], {0})
