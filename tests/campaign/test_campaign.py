"""A short campaign on the real stack, and the checker on diaries that are made up."""

import fcntl
import shutil
import subprocess
from collections import Counter
from itertools import islice
from random import Random

import pytest

from campaign import faults
from campaign.diary import Diary, Entry
from campaign.judge import (
    Approval,
    Promise,
    Restore,
    Silence,
    hosts_with_two_owners,
    judge_budget,
    lost_volumes,
    told,
)
from campaign.run import HOSTS, run_campaign
from campaign.workload import TASK, pool_of
from support.network import why_no_namespaces

DOUBT = faults.SUSPECT_AFTER


@pytest.mark.timeout(900)
def test_a_short_campaign_finds_the_job_that_overspends_and_nothing_else(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    report = run_campaign(tmp_path, count=10, seed=1179, overspend=True)
    overspent = report["findings"].pop("stops beyond the budget")
    assert overspent and all(finding.startswith("spendthrift: ") for finding in overspent)
    assert not any(report["findings"].values()), report["findings"]
    assert report["figures"]["etcd writes"]["acknowledged"]
    assert report["figures"]["planned stops"]["web"]["within the budget"]


def test_a_seed_gives_the_same_faults_and_each_deck_has_every_kind():
    first, again, other = (list(islice(faults.deal(Random(n), HOSTS), 200)) for n in (7, 7, 8))
    assert first == again != other
    dealt = Counter((fault.kind, fault.target) for fault in first)
    assert all(dealt[kind, part] for kind in ("kill", "freeze") for part in faults.CONTROL_PLANE)
    assert {"partition", "fill_disk", "power_off", "fence"} <= {kind for kind, _ in dealt}


def timeline(story):
    """Three tasks are up long before the story. `term:1` is task 1; `1b` is its next process.

    `restart:1` and `move:1` are approvals, and a bare number lets that many seconds pass.
    """
    entries, approvals, now = [], [], 0.0
    for word in ["ready:0", "ready:1", "ready:2", "100", *story.split()]:
        what, _, task = word.partition(":")
        now += 0.01 if task else float(what)
        if what in ("restart", "move"):
            approvals.append(Approval(now, "web", int(task), what, "rollout"))
        elif task:
            entries.append(Entry(now, what, hash(task), "web", int(task[0]), f"h{task}", "1", ""))
    return entries, approvals


def judged(story, silences=()):
    return judge_budget(*timeline(story), "web", Promise(3, 1), doubt=DOUBT, silences=silences)


@pytest.mark.parametrize(
    ("story", "doubtful", "findings"),
    [
        pytest.param("restart:0 term:0 ready:0b restart:1 term:1", 0, 0, id="one after another"),
        pytest.param("restart:0 restart:1", 0, 1, id="two at once, though neither has arrived"),
        pytest.param("restart:0 term:0 start:0b 9 restart:1", 0, 1, id="the first is not ready"),
        pytest.param("restart:0 9 dead:1 9 term:0", 0, 0, id="a failure after the approval"),
        pytest.param("ready:3 move:0 restart:1", 0, 0, id="a surge task came first"),
        pytest.param("ready:3 dead:1 dead:2 9 move:0", 0, 0, id="a replaced task is free"),
        pytest.param("ready:3 move:0 dead:1 9 move:2", 0, 1, id="a surge task replaces only one"),
        pytest.param("restart:0 dead:1 9 restart:1", 0, 0, id="a dead task is free"),
        pytest.param("dead:0 3 restart:1", 1, 0, id="a crash that the gate may not know of"),
        pytest.param("dead:0 5 restart:1", 0, 1, id="a crash that it must know of"),
        pytest.param("dead:0 restart:1 restart:2", 1, 1, id="a crash excuses no second stop"),
        pytest.param("dead:0 restart:0 restart:1", 0, 1, id="a crash that it has acted on"),
        pytest.param("restart:0 sick:1 restart:1", 1, 0, id="a sick task may be free"),
        pytest.param("sick:1 restart:1 restart:0", 0, 1, id="and then counts as down"),
        pytest.param("sick:1 5 restart:0 restart:1", 0, 1, id="it was sick long ago"),
        pytest.param("dead:1 ready:1b restart:0 restart:1", 1, 0, id="it has only just come back"),
        pytest.param(
            "dead:0 dead:1 ready:0b ready:1b 25 restart:0 restart:1 restart:2",
            0,
            2,
            id="three stops long after two recoveries",
        ),
        pytest.param("term:0", 0, 1, id="a stop that nobody approved"),
        pytest.param("sick:0 term:0", 0, 1, id="a sick task's stop needs approval too"),
        pytest.param("restart:0 term:0 ready:0b term:0b", 0, 1, id="an approval is used once"),
        pytest.param("restart:0 dead:0 ready:0b term:0b", 0, 0, id="it crashed before its stop"),
    ],
)
def test_each_stop_is_judged_as_of_its_approval(story, doubtful, findings):
    verdict = judged(story)
    assert (len(verdict.doubtful), len(verdict.findings)) == (doubtful, findings), verdict


def test_a_doubtful_stop_comes_with_its_evidence():
    assert judged("dead:0 3 restart:1").doubtful == [
        "web: the restart of task 1 on h1 (rollout), approved at 103.05, left only [2] up, "
        "and the budget is 1, but task 0 had failed 3.01s before"
    ]


@pytest.mark.parametrize(
    ("story", "silence", "doubtful", "findings"),
    [
        pytest.param("dead:0 5 move:1", ("h1", 90, 110, 110), 0, 0, id="its host is silent"),
        pytest.param("restart:0 move:1", ("h1", 80, 90, 98), 1, 0, id="it may still have been"),
        pytest.param("restart:0 move:1", ("h1", 80, 90, 95), 0, 1, id="it is long back"),
        pytest.param("restart:0 move:1", ("h1", 98, 99, 99), 0, 1, id="it was away too briefly"),
        pytest.param("restart:0", ("h1", 90, 110, 110), 0, 1, id="a silent task counts as down"),
        pytest.param("restart:0", ("h1", 98, 110, 110), 0, 0, id="but not at once"),
    ],
)
def test_a_silence_counts_once_it_has_lasted(story, silence, doubtful, findings):
    verdict = judged(story, [Silence(*silence)])
    assert (len(verdict.doubtful), len(verdict.findings)) == (doubtful, findings), verdict


@pytest.mark.parametrize(("took", "doubtful", "findings"), [(0.1, 0, 1), (0.3, 1, 0)])
def test_a_silence_that_becomes_overdue_during_the_round_leaves_a_doubt(took, doubtful, findings):
    entries, (stop,) = timeline("restart:0")
    silence = Silence("h1", stop.at - DOUBT - 0.2, 110, 110)
    stops = [stop._replace(took=took)]
    verdict = judge_budget(entries, stops, "web", Promise(3, 1), doubt=DOUBT, silences=[silence])
    assert (len(verdict.doubtful), len(verdict.findings)) == (doubtful, findings), verdict


@pytest.mark.parametrize(
    ("first", "ends", "findings"), [("batch", "term", 1), ("batch", "exit", 0), ("etcd", "term", 0)]
)
def test_two_pools_may_not_run_on_one_host_at_once(first, ends, findings):
    steps = [("start", 1, first), (ends, 1, first), ("start", 2, "web")]
    entries = [Entry(0, what, pid, job, 0, "h", "1", "") for what, pid, job in steps]
    assert len(hosts_with_two_owners(entries, pool_of)) == findings


def test_lines_of_one_instant_keep_their_order(tmp_path):
    kept = Diary(tmp_path / "diary")
    kept.path.write_text("1.0 term 7 web 0 h 1 x\n1.0 exit 7 web 0 h 1 x\n1.0 half a li")
    assert [entry.what for entry in kept.entries()] == ["term", "exit"]


@pytest.mark.parametrize(
    ("losses", "restores", "findings"),
    [
        pytest.param([(30, 15)], [], 1, id="no restore was asked for"),
        pytest.param([(30, 15)], [(20, 0, 10)], 0, id="the writes since the backup"),
        pytest.param([(30, 5)], [(20, 0, 10)], 1, id="a write from before the backup"),
        pytest.param([(30, 15)], [(20, 1, 10)], 1, id="another task was restored"),
        pytest.param([(30, 15)], [(40, 0, 10)], 1, id="the restore came later"),
        pytest.param([(30, 15), (50, 45)], [(20, 0, 10)], 1, id="a restore explains one loss"),
        pytest.param([(30, 7)], [(9, 0, 5), (20, 0, 10)], 1, id="only the last restore counts"),
    ],
)
def test_only_a_restore_may_lose_writes_to_a_volume(losses, restores, findings):
    entries = [Entry(at, "lost", 1, "vault", 0, "h", str(since), "") for at, since in losses]
    assert len(lost_volumes(entries, [Restore(*each) for each in restores])) == findings


def test_a_task_tells_of_a_held_slot_and_of_a_copy_that_is_stale_or_in_use(tmp_path):
    diary, volume = Diary(tmp_path / "diary"), tmp_path / "volume"
    volume.mkdir()
    env = dict.fromkeys(("JOB", "INDEX", "HOST", "RELEASE", "ADDRESS", "SECONDS", "EXCLUSIVE"), "0")

    def run_task(on):
        before = len(diary.entries())
        subprocess.run(TASK, env=env | {"DIARY": diary.path, "VOLUME": on}, check=True)
        new = diary.entries()[before:]
        return [what for what in ("duplicate", "shared", "lost") if told(new, what, "")]

    assert run_task(volume) == []
    moved = shutil.copytree(volume, tmp_path / "moved")
    assert run_task(moved) == []
    assert run_task(volume) == ["lost"]
    for held, complaint in (("diary.0.0", "duplicate"), ("diary.mark-*", "shared")):
        with next(tmp_path.glob(held)).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert run_task(shutil.copytree(volume, tmp_path / complaint)) == [complaint]
        volume = tmp_path / complaint
