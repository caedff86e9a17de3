"""Sessions, kept counts, charts and wording."""

import asyncio
import time

import pytest
from pydantic import SecretStr

from opentwine.schemas.errors import NotFound
from opentwine.web.pages import charts, sessions, tallies, wording
from opentwine.web.signing import SigningKeys


def test_a_cookie_holds_on_every_server_with_the_key_until_it_expires(monkeypatch):
    one, other, foreign = (sessions.Sessions(SigningKeys(SecretStr(key))) for key in "aab")
    monkeypatch.setattr(time, "time", lambda: 1000)
    cookie = one.sign("abc")
    assert foreign.verify(cookie) is None
    assert one.cookie == other.cookie != foreign.cookie
    for changed in (cookie.replace("abc", "abd", 1), cookie[:-1], "", "...", "é.é"):
        assert one.verify(changed) is None
    monkeypatch.setattr(time, "time", lambda: 1000 + sessions.LIFETIME - 1)
    assert other.verify(cookie).token_id == "abc"
    monkeypatch.setattr(time, "time", lambda: 1000 + sessions.LIFETIME + 1)
    assert other.verify(cookie) is None


async def test_a_slow_count_is_made_once_and_never_holds_a_request_up(monkeypatch):
    monkeypatch.setattr(tallies, "_REST", 0)
    kept, answers, begun = tallies.Tallies(quick=0.005, timeout=0.01), asyncio.Queue(), []

    async def count():
        begun.append(True)
        return await answers.get()

    async def look():
        value = (await kept.get("hosts", count)).value
        await asyncio.sleep(0)
        return value

    assert [await look(), await look(), len(begun)] == [None, None, 1]
    answers.put_nowait(7)
    await asyncio.sleep(0)
    assert [await look(), await look(), len(begun)] == [7, 7, 2]
    answers.put_nowait(8)
    await asyncio.sleep(0)
    assert (await kept.get("hosts", count)).value == 8
    answers.put_nowait(9)


async def test_a_count_of_something_that_has_gone_is_not_shown_on():
    kept, left = tallies.Tallies(quick=60, timeout=60), [3]

    async def count():
        if not left:
            raise NotFound("gone")
        return left.pop()

    assert (await kept.get("profile", count)).value == 3
    with pytest.raises(NotFound):
        await kept.get("profile", count)


@pytest.mark.parametrize(
    ("peak", "whole", "ticks"),
    [
        (0, False, [0, 1]),
        (1, True, [0, 1]),
        (7, True, [0, 2, 4, 6, 8]),
        (1380, False, [0, 500, 1000, 1500]),
        (0.9, False, [0, 0.5, 1]),
    ],
)
def test_an_axis_has_round_values_that_cover_the_peak(peak, whole, ticks):
    assert charts.value_ticks(peak, whole) == pytest.approx(ticks)


def test_a_missing_reading_is_a_gap_in_the_line():
    series = charts.Series("load", "", [(0, 4), (25, 2), (50, None), (100, 4)])
    (line,) = charts.line_chart("Load", [series]).lines
    assert line.path == "M0.00 0.00h0L25.00 50.00M100.00 0.00h0"
    assert charts.line_chart("Load", [charts.Series("load", "", [(0, None)])]) is None


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-3, "0s"), (59.9, "59s"), (61, "1m 1s"), (3605, "1h"), (12_000, "3h 20m"), (90_000, "1d 1h")],
)
def test_a_span_is_put_in_its_two_largest_units(seconds, text):
    assert wording.span(seconds) == text
