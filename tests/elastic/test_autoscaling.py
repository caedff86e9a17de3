"""The autoscaler on the real database."""

import math
from datetime import UTC, datetime

import pytest

from opentwine.activities import autoscaling, job_commands
from opentwine.planning import jobs as job_rules
from opentwine.planning.autoscale import Reading
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import BadInput, Conflict, NotFound
from opentwine.schemas.job import PrometheusMetric
from opentwine.schemas.views.metrics import Push, Sample
from opentwine.store.db import Database
from opentwine.store.directory import metric_sources
from opentwine.store.shard import autoscaling as scaled_jobs
from opentwine.store.shard import metrics
from opentwine.store.views.autoscaling import scaling_chart

DAY = 86400
PUSHED = {"min": 1, "max": 15, "metric": {"pushed": "load"}, "target": 100}
CPU = {"min": 1, "max": 15, "target": "50%"}


@pytest.fixture(autouse=True)
def two_hosts(region):
    region.add_host("a")
    region.add_host("b", power_domain="other")


def decide(region, load=None, queried=None):
    if load is not None:
        region.run(metrics.push, SYSTEM, "web", "load", Push(value=load))
    tasks = region.run(metrics.warm_tasks, ["web"], region.settings.autoscale_warm_up)
    region.run(
        autoscaling.scale, region.settings, "web", queried, region.job_usage(tasks).get("web")
    )
    status = region.status("web")
    return status.count, status.autoscale.reason


def load_history(region, demand, days, step, name="load"):
    now = region.now
    times = [now - ago for ago in range(step, days * DAY, step)]
    samples = [Sample(at=datetime.fromtimestamp(at, UTC), value=demand(at - now)) for at in times]
    return region.run(metrics.push, SYSTEM, "web", name, Push(samples=samples))


def test_a_pushed_value_sets_the_count_and_the_gate_follows(region):
    region.apply("web", count=2, autoscale=PUSHED)
    reason = "Growing to 5: demand of 500 at 100 a task needs 5."
    assert decide(region, 500) == (5, reason)
    region.settle()
    assert len(region.places("web")) == 5
    assert region.events("job.autoscaled") == [reason]


def test_an_empty_stale_or_nan_metric_holds_the_count_and_says_why(region):
    region.apply("web", count=4, autoscale=PUSHED | {"scale_in_after": 0})
    count, reason = decide(region)
    assert count == 4 and "tw metric push web load" in reason
    region.run(metrics.push, SYSTEM, "web", "load", Push(value=0))
    region.wait(400)
    count, reason = decide(region)
    assert count == 4 and "stale" in reason

    query = PrometheusMetric(prometheus="main", query="up")
    region.apply("web", autoscale=PUSHED | {"scale_in_after": 0, "metric": query.document()})
    count, reason = decide(region, queried=(query, Reading(math.nan)))
    assert count == 4 and "nan" in reason
    assert region.sql("SELECT * FROM demand_slots") == []


def test_cpu_of_warming_tasks_and_of_a_rollout_scales_nothing(region):
    region.cpu["web"] = 1000
    region.apply("web", count=2, autoscale=CPU)
    assert decide(region) == (2, "Holding at 2: the metric is skewed by warming tasks.")
    region.wait(31)
    region.sick.add("web")
    region.apply("web", count=2, autoscale=CPU, env={"V": "2"})
    region.wait(31)
    assert decide(region) == (2, "Holding at 2: the metric is skewed by a rollout.")
    assert region.sql("SELECT * FROM demand_slots") == []
    region.sick.clear()
    region.beat()
    region.settle()
    region.wait(31)
    assert decide(region)[0] == 4


def test_a_rollout_that_waits_at_its_canary_does_not_freeze_the_count(region):
    update = {"canary": 1, "min_healthy": 0}
    region.apply("web", count=3, autoscale=PUSHED, update=update)
    region.apply("web", count=3, autoscale=PUSHED, update=update, env={"V": "2"})
    assert region.status("web").state == "canary"
    assert decide(region, 600)[0] == 6


def test_a_task_without_a_measurement_is_not_taken_as_idle(region):
    region.cpu |= {"web": 500, ("web", 0): None}
    region.apply("web", count=4, autoscale=CPU | {"scale_in_after": 0})
    region.wait(31)
    assert decide(region) == (4, "Holding at 4: demand of 2,000 at 500 a task needs 4.")
    region.cpu |= {"web": None, ("web", 0): 0}
    region.beat()
    count, reason = decide(region)
    assert count == 4 and "only 1 of 4 tasks" in reason


def test_the_cool_down_holds_across_a_restart_of_the_scheduler(region, database_url):
    region.apply("web", autoscale=PUSHED | {"scale_in_after": "10m"})
    decide(region, 800)
    region.settle()
    region.wait(290)
    restarted = Database(database_url)
    region.run = restarted.run
    count, reason = decide(region, 100)
    assert count == 8 and "shrinking waits another" in reason
    region.wait(290)
    assert decide(region, 100)[0] == 8
    region.wait(30)
    assert decide(region, 100)[0] == 1
    restarted.close()


def test_applying_the_job_file_again_keeps_the_autoscaled_count(region):
    region.apply("web", count=2, autoscale=PUSHED)
    decide(region, 700)
    region.apply("web", count=2, autoscale=PUSHED)
    region.apply("web", count=2, autoscale=PUSHED, env={"V": "2"})
    assert len(region.places("web")) == 7
    region.apply("web", count=2, autoscale=PUSHED | {"max": 5}, env={"V": "2"})
    assert len(region.places("web")) == 5


def test_a_count_set_by_hand_gets_a_full_wait(region):
    region.apply("web", autoscale=PUSHED)
    decide(region, 100)
    region.run(job_commands.run, SYSTEM, "web", job_rules.scale, 6)
    region.settle()
    assert decide(region, 100)[0] == 6


def test_the_buffer_reaches_for_a_second_power_domain(region):
    region.apply("web", autoscale=PUSHED | {"buffer": "power_domain"})
    assert decide(region, 300)[0] == 6


def test_loaded_hourly_history_gives_a_forecast_and_a_chart(region):
    def surges_in_two_hours(offset):
        return 900.0 if 2 * 3600 <= offset % DAY <= 5 * 3600 else 100.0

    region.apply("web", autoscale=PUSHED)
    assert load_history(region, surges_in_two_hours, days=40, step=3600).too_old > 100
    decide(region, 100)
    chart = region.run(scaling_chart, SYSTEM, "web", DAY)
    assert max(point.demand for point in chart.past) == 900
    assert chart.past[-1].count == region.status("web").count < 3
    assert max(point.count for point in chart.ahead) in (9, 10)
    region.wait(3600 + 1500)
    count, reason = decide(region, 433)
    assert count >= 5 and "forecast" in reason


def test_lent_hosts_are_recalled_before_a_forecast_peak_and_no_more_than_it_needs(region):
    def surges_in_an_hour(offset):
        return 450.0 if 3600 <= offset % DAY <= 3 * 3600 else 50.0

    for host in "cd":
        region.add_host(host)
    region.entitle("shop", lend={"recall_deadline": "5m"})
    region.entitle("research", opportunistic=True)
    autoscale = PUSHED | {"scale_in_after": 0}
    region.apply("web", entitlement="shop", count=8, resources={"cpu": 5}, autoscale=autoscale)
    load_history(region, surges_in_an_hour, days=3, step=300)
    assert decide(region, 50)[0] == 1
    region.settle()
    region.run(lambda tx: tx.execute("UPDATE hosts SET offered = true WHERE tenants = 0"))
    region.apply("fit", entitlement="research", type="batch", count=3, resources={"cpu": 10})
    assert len(region.sql("SELECT * FROM hosts WHERE lent_to = 'research'")) == 3
    assert region.run(scaled_jobs.pools_expecting_peaks) == []
    region.wait(2900)
    assert decide(region, 50)[0] == 1
    assert region.run(scaled_jobs.pools_expecting_peaks) == ["shop"]
    assert len(region.run(autoscaling.recall_for_peak, "shop")) == 2
    assert region.run(autoscaling.recall_for_peak, "shop") == []


def test_pushes_that_nothing_would_read_are_refused(region):
    region.submit("plain")
    region.submit("web", autoscale=CPU)
    future = Sample(at=datetime.fromtimestamp(region.now + 3600, UTC), value=1)
    for job, name, push, refusal, words in [
        ("plain", "load", Push(value=1), Conflict, "no `autoscale`"),
        ("web", "load", Push(value=1), NotFound, "scales on the metric cpu"),
        ("web", "cpu", Push(value=1), Conflict, "only its past"),
        ("web", "cpu", Push(samples=[future]), BadInput, "future"),
    ]:
        with pytest.raises(refusal, match=words):
            region.run(metrics.push, SYSTEM, job, name, push)


def test_a_new_job_of_a_deleted_ones_name_inherits_no_demand(region):
    region.submit("web", count=0, autoscale=PUSHED | {"min": 0})
    region.run(metrics.push, SYSTEM, "web", "load", Push(value=900))
    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    region.settle()
    region.apply("web", autoscale=PUSHED)
    assert decide(region)[0] == 1


def test_old_decisions_are_thinned_and_then_forgotten(region):
    region.apply("web", autoscale=PUSHED)
    region.wait(310 - region.now % 300)
    for _ in range(3):
        decide(region, 100)
    for seconds, points, slots in [(0, 3, 1), (7200, 1, 1), (40 * DAY, 0, 0)]:
        region.wait(seconds)
        region.run(scaled_jobs.forget_old)
        assert len(region.sql("SELECT * FROM scaling_points")) == points
        assert len(region.sql("SELECT * FROM demand_slots")) == slots


def test_a_source_keeps_its_password_to_itself_and_stays_while_in_use(region):
    region.run(metric_sources.add, SYSTEM, None, "main", "http://tw:hunter2@127.0.0.1:9/p")
    listed = region.run(metric_sources.list_sources, SYSTEM)
    assert [source.url for source in listed] == ["http://127.0.0.1:9/p"]
    assert "hunter2" not in region.events("metric_source.added")[0]
    region.submit("web", autoscale=PUSHED | {"metric": {"prometheus": "main", "query": "up"}})
    with pytest.raises(Conflict, match="job web"):
        region.run(metric_sources.remove, SYSTEM, "main")
