import pytest

from opentwine.planning.failover import Silent, judge, lost_per_minute, reconnect_spread


def verdict(seconds, *, fleet=10, lately_lost=0, allowance=100, released=False):
    silent = [Silent(f"h{n}", each, released) for n, each in enumerate(seconds)]
    limits = {"lost_after": 60, "brake_share": 0.4, "allowance": allowance}
    found = judge(silent, lately_lost=lately_lost, fleet=fleet, **limits)
    return found.lost, bool(found.brake)


@pytest.mark.parametrize(
    ("seconds", "others", "expected"),
    [
        pytest.param([59, 61], {}, (["h1"], False), id="only a host that is overdue is lost"),
        pytest.param([61, 61], {"fleet": 2}, (["h0", "h1"], False), id="two never trip the brake"),
        pytest.param([61] * 3, {"fleet": 9}, (["h0", "h1", "h2"], False), id="a third may go"),
        pytest.param([61, 30, 30, 30, 30], {}, ([], True), id="suspects count towards the brake"),
        pytest.param([61], {"lately_lost": 4}, ([], True), id="so do those just lost"),
        pytest.param([61, 99, 70], {"allowance": 2}, (["h1", "h2"], False), id="longest first"),
        pytest.param(
            [61] * 5,
            {"released": True, "allowance": 1},
            (["h0"], False),
            id="a released brake leaves the rate limit",
        ),
    ],
)
def test_judging_silence(seconds, others, expected):
    assert verdict(seconds, **others) == expected


@pytest.mark.parametrize(
    ("fleet", "configured", "expected"),
    [
        pytest.param(100, None, 120, id="a small fleet has a fixed allowance"),
        pytest.param(1_000_000, None, 50_000, id="a large one may lose a power domain in a minute"),
        pytest.param(1_000_000, 7, 7, id="a setting overrides it"),
        pytest.param(100, 0, 0, id="even a setting of none"),
    ],
)
def test_the_failover_rate_grows_with_the_fleet(fleet, configured, expected):
    assert lost_per_minute(fleet, configured) == expected


@pytest.mark.parametrize("agents", [0, 6, 499, 501, 5000, 8000])
def test_a_dead_brokers_agents_arrive_at_no_more_than_500_a_second(agents):
    assert agents / 500 <= reconnect_spread(agents, suspect_after=20) <= max(agents / 250, 0.25)


def test_however_many_they_are_they_arrive_before_they_are_suspect():
    assert reconnect_spread(1_000_000, suspect_after=20) == 20
