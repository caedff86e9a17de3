"""A global rollout's decisions, from what its regions answer."""

import pytest

from opentwine.formats.documents import parse_job
from opentwine.planning import regions
from opentwine.schemas.messages.regions import RegionStatus


def new_progress(*, auto_revert=True, proven=False):
    stops = [{"name": "a", "count": 4, "bake": "1m"}, {"name": "b", "bake": "1m"}, {"name": "c"}]
    job = {"kind": "job", "name": "web", "command": ["run"], "count": 2, "regions": stops}
    return regions.new_progress(
        parse_job(job | {"update": {"auto_revert": auto_revert}}), proven=proven
    )


def see(progress, now=0, **fields):
    usual = {"revision": 2, "rollout": 9, "changed": True, "previous": 1, "state": "rolled_out"}
    seen = RegionStatus(**usual | {"count": 4, "healthy": 4} | fields)
    stage = regions.current_stage(progress)
    # The workflow takes these steps in turn, and skips those whose phase the region is not in.
    for phase, judge in [
        ("to_revert", regions.follow_revert),
        ("reverting", regions.follow_revert),
        ("pending", regions.after_submission),
        ("rolling", regions.follow_rollout),
        ("baking", regions.follow_bake),
    ]:
        if regions.is_in_phase(progress, stage.region, phase):
            vars(progress).update(vars(judge(progress, seen, now)))
    return [stage.state for stage in progress.regions]


def past_first_region(**options):
    progress = new_progress(**options)
    see(progress)
    see(progress, 60)
    return progress


def test_regions_go_in_order_each_after_the_bake_of_the_one_before():
    progress = new_progress()
    assert [stage.count for stage in progress.regions] == [4, 2, 2]
    assert see(progress, 0, state="rolling") == ["rolling", "pending", "pending"]
    assert see(progress, 100) == see(progress, 159) == ["baking", "pending", "pending"]
    assert regions.pause(progress, age=1000, now=159) == 1
    assert see(progress, 160) == ["done", "pending", "pending"]
    see(progress, 161), see(progress, 221)
    assert see(progress, 222) == ["done"] * 3
    assert (progress.state, regions.summary(progress)) == ("succeeded", "rolled out in a, b, c")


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
    progress = new_progress(auto_revert=False)
    see(progress, restarts=5)
    assert see(progress, 60, **later)[0] == state


def test_a_failed_bake_reverts_the_latest_region_first():
    progress = past_first_region()
    see(progress, 61)
    assert see(progress, 62, restarts=1) == ["done", "failed", "skipped"]
    assert see(progress, 63, state="rolling") == ["done", "reverting", "skipped"]
    assert see(progress, 64) == ["done", "reverted", "skipped"]
    assert see(progress, 65) == ["reverted", "reverted", "skipped"]
    assert progress.state == "failed"
    assert regions.summary(progress).endswith("during the bake; reverted a, b; spared c")


def test_a_region_that_reverted_itself_is_not_reverted_again():
    progress = past_first_region()
    see(progress, 61, state="reverted")
    assert regions.current_stage(progress).region == "a"


def test_without_auto_revert_a_failure_only_stops():
    progress = past_first_region(auto_revert=False)
    assert see(progress, 61, state="failed", reason="no") == ["done", "failed", "skipped"]
    assert regions.summary(progress) == "failed: b: no; stays in a; spared c"
    assert regions.current_stage(progress) is None


def test_a_refused_revert_does_not_hold_up_the_others():
    progress = past_first_region()
    see(progress, 61), see(progress, 62, unwell=1)
    progress = regions.after_refusal(progress, 62, "changed since")
    assert see(progress, 63) == ["reverted", "failed", "skipped"]


@pytest.mark.parametrize(("proven", "state"), [(True, "done"), (False, "baking")])
def test_an_unchanged_region_skips_its_bake_only_if_the_spec_has_passed_before(proven, state):
    assert see(new_progress(proven=proven), changed=False, rollout=None)[0] == state
