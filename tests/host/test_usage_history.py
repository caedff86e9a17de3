"""The hour of usage that an agent keeps, and its charts."""

from datetime import UTC, datetime

from opentwine.host.usage_history import UsageHistory
from opentwine.schemas.views.usage import TaskUsageView, UsagePoint
from opentwine.web.pages.charts import usage_charts


def test_a_step_has_the_mean_cpu_and_the_highest_memory():
    history = UsageHistory()
    for now, cpu, memory in [(100, 100, 9), (105, 300, 5), (110, 50, 7)]:
        history.add("web", now, cpu, memory)
    samples = [(each.age, each.cpu_milli, each.memory) for each in history.of("web", 120)]
    assert samples == [(15, 200, 9), (10, 50, 7)]
    assert history.of("other", 120) == []


def test_only_the_last_hour_is_kept():
    history = UsageHistory()
    history.add("gone", 0, 1, 1)
    for now in range(0, 7200, 5):
        history.forget_old(now)
        history.add("web", now, 1, 1)
    assert 3590 <= history.of("web", 7195)[0].age <= 3600
    assert len(history.of("web", 7195)) <= 361
    assert history.of("gone", 7195) == []


def test_a_chart_has_a_gap_while_the_task_did_not_run():
    points = [
        UsagePoint(at=datetime.fromtimestamp(at, UTC), cpu=0.5, memory=2**26)
        for at in (0, 10, 20, 300, 310)
    ]
    task = TaskUsageView(
        index=0, cpu_requested=1, memory_requested=0, host="a", state="running", restarts=1
    )
    cpu, memory = usage_charts(points, task)
    assert [(line.label, line.path.count("M")) for line in cpu.lines] == [
        ("used", 2),
        ("requested", 1),
    ]
    assert (memory.title, memory.summary) == ("Memory (MiB)", "used between 64 and 64")
