"""A global rollout's decisions, from what its regions answer."""

import pytest

from opentwine.formats.documents import parse_job
from opentwine.planning import regions
from opentwine.schemas.messages.regions import Sighting


def set_out(*, auto_revert=True, proven=False):
    stops = [{"name": "a", "count": 4, "bake": "1m"}, {"name": "b", "bake": "1m"}, {"name": "c"}]
    job = {"kind": "job", "name": "web", "command": ["run"], "count": 2, "regions": stops}
    return regions.set_out(parse_job(job | {"update": {"auto_revert": auto_revert}}), proven=proven)


def see(journey, now=0, **fields):
    usual = {"revision": 2, "rollout": 9, "changed": True, "previous": 1, "state": "rolled_out"}
    seen = Sighting(**usual | {"count": 4, "healthy": 4} | fields)
    regions.on_sighting(journey, regions.current_leg(journey), seen, now)
    return [leg.state for leg in journey.regions]


def past_first_region(**options):
    journey = set_out(**options)
    see(journey)
    see(journey, 60)
    return journey


def test_regions_go_in_order_each_after_the_bake_of_the_one_before():
    journey = set_out()
    assert [leg.count for leg in journey.regions] == [4, 2, 2]
    assert see(journey, 0, state="rolling") == ["rolling", "pending", "pending"]
    assert see(journey, 100) == see(journey, 159) == ["baking", "pending", "pending"]
    assert regions.pause(journey, age=1000, now=159) == 1
    assert see(journey, 160) == ["done", "pending", "pending"]
    see(journey, 161), see(journey, 221)
    assert see(journey, 222) == ["done"] * 3
    assert (journey.state, regions.summary(journey)) == ("succeeded", "rolled out in a, b, c")


@pytest.mark.parametrize(
    ("later", "state"),
    [
        ({"restarts": 5}, "done"),
        ({"restarts": 6}, "failed"),
        ({"restarts": 5, "unwell": 1}, "failed"),
        ({"restarts": 6, "unwell": 1, "count": 100}, "done"),
        ({"restarts": 5, "missing": 1}, "baking"),
        ({"state": "displaced"}, "failed"),
    ],
)
def test_what_ends_a_bake(later, state):
    journey = set_out(auto_revert=False)
    see(journey, restarts=5)
    assert see(journey, 60, **later)[0] == state


def test_a_failed_bake_reverts_the_latest_region_first():
    journey = past_first_region()
    see(journey, 61)
    assert see(journey, 62, restarts=1) == ["done", "failed", "skipped"]
    assert see(journey, 63, state="rolling") == ["done", "reverting", "skipped"]
    assert see(journey, 64) == ["done", "reverted", "skipped"]
    assert see(journey, 65) == ["reverted", "reverted", "skipped"]
    assert journey.state == "failed"
    assert regions.summary(journey).endswith("during the bake; reverted a, b; spared c")


def test_a_region_that_reverted_itself_is_not_reverted_again():
    journey = past_first_region()
    see(journey, 61, state="reverted")
    assert regions.current_leg(journey).region == "a"


def test_without_auto_revert_a_failure_only_stops():
    journey = past_first_region(auto_revert=False)
    assert see(journey, 61, state="failed", reason="no") == ["done", "failed", "skipped"]
    assert regions.summary(journey) == "failed: b: no; stays in a; spared c"
    assert regions.current_leg(journey) is None


def test_a_refused_revert_does_not_hold_up_the_others():
    journey = past_first_region()
    see(journey, 61), see(journey, 62, unwell=1)
    regions.on_refusal(journey, regions.current_leg(journey), "changed since")
    assert see(journey, 63) == ["reverted", "failed", "skipped"]


@pytest.mark.parametrize(("proven", "state"), [(True, "done"), (False, "baking")])
def test_an_unchanged_region_skips_its_bake_only_if_the_spec_has_passed_before(proven, state):
    assert see(set_out(proven=proven), changed=False, rollout=None)[0] == state
