"""A short campaign on the real stack, and the checker on diaries that are made up."""

from collections import Counter
from random import Random

import pytest

from campaign import faults
from campaign.diary import Diary, Entry
from campaign.judge import DOUBT, Promise, duplicates, judge_budget
from campaign.run import HOSTS, run_campaign
from support.network import why_no_namespaces


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_short_campaign_finds_the_job_that_overspends_and_nothing_else(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    report = run_campaign(tmp_path, count=10, seed=164, lull=1, overspend=True)
    overspent = report["findings"].pop("stops beyond the budget")
    assert overspent and all(finding.startswith("spendthrift: ") for finding in overspent)
    assert not any(report["findings"].values()), report["findings"]
    assert report["figures"]["etcd writes"]["acknowledged"]
    assert report["figures"]["planned stops"]["web"]["within the budget"]


def test_a_seed_gives_the_same_faults_and_each_deck_has_every_kind():
    waves = faults.deal(Random(7), 25, HOSTS)
    assert waves == faults.deal(Random(7), 25, HOSTS) != faults.deal(Random(8), 25, HOSTS)
    dealt = Counter((fault.kind, fault.target) for wave in waves for fault in wave)
    assert dealt.total() == 25
    assert all(dealt[kind, part] for kind in ("kill", "freeze") for part in faults.CONTROL_PLANE)
    assert {"partition", "fill_disk", "power_off", "fence"} <= {kind for kind, _ in dealt}


def diary(story):
    """Three tasks are up long before the story. `term:1` is task 1; `1b` is its next process."""
    words = ["ready:0", "ready:1", "ready:2", "later", *story.split()]
    entries, now = [], 0.0
    for word in words:
        now += {"later": DOUBT + 1, "soon": DOUBT * 0.6}.get(word, 0.1)
        if ":" in word:
            what, task = word.split(":")
            entries.append(Entry(now, what, hash(task), "web", int(task[0]), f"h{task}", "1", ""))
    return entries


@pytest.mark.parametrize(
    ("story", "findings"),
    [
        pytest.param("term:0 exit:0 ready:0b term:1", 0, id="one after another"),
        pytest.param("term:0 term:1", 1, id="two at once"),
        pytest.param("term:0 exit:0 start:0b term:1", 1, id="the first is not ready yet"),
        pytest.param("ready:3 term:0 term:1", 0, id="a spare came first"),
        pytest.param("ready:0b term:0 term:1", 0, id="a lost host stops what was replaced"),
        pytest.param("dead:0 term:1", 0, id="a crash that the gate may not know of"),
        pytest.param("dead:0 later term:1", 1, id="a crash that it must know of"),
        pytest.param("dead:0 term:1 term:2", 1, id="a crash excuses no second stop"),
        pytest.param("term:0 sick:1 term:1", 0, id="a sick task costs nothing"),
        pytest.param("sick:1 term:1 term:0", 0, id="the free stop arrives first"),
        pytest.param(
            "sick:1 soon term:1 ready:1b soon term:0 term:1b", 1, id="no inherited excuse"
        ),
        pytest.param("sick:1 later term:0 term:1", 1, id="it was sick long ago"),
        pytest.param("dead:1 ready:1b term:0 term:1b", 0, id="it has only just come back"),
        pytest.param("term:1 exit:1 ready:1b term:0 term:1b", 1, id="a restart is no crash"),
    ],
)
def test_the_budget_is_judged_from_the_diary(story, findings):
    assert len(judge_budget(diary(story), "web", Promise(3, 1)).findings) == findings


def test_only_a_recent_silence_of_its_own_host_excuses_a_stop():
    entries = diary("term:0 term:1")
    now = entries[-1].at
    for host, ended, findings in [("h1", now - 5, 0), ("h2", now, 1), ("h1", now - DOUBT - 1, 1)]:
        silences = [(host, ended - 10, ended)]
        assert len(judge_budget(entries, "web", Promise(3, 1), silences).findings) == findings


def test_lines_of_one_instant_keep_their_order(tmp_path):
    kept = Diary(tmp_path / "diary")
    kept.path.write_text("1.0 term 7 web 0 h 1 x\n1.0 exit 7 web 0 h 1 x\n1.0 half a li")
    assert [entry.what for entry in kept.entries()] == ["term", "exit"]


def test_a_task_that_finds_its_slot_taken_is_reported():
    assert len(duplicates(diary("start:0b duplicate:0b"))) == 1
