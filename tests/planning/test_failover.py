import pytest

from opentwine.planning.failover import Silent, judge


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
