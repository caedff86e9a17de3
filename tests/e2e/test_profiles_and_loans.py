"""Profiles and loans on a whole stack. Its hosts have network namespaces where that is possible."""

import json
from pathlib import Path

import psutil
import pytest

from support.network import why_no_namespaces
from support.waiting import wait_until

STORE = Path(__file__).parents[2] / "examples/store.yaml"
KNOB = "/proc/sys/net/core/somaxconn"
WHOLE_HOST = {"cpu": 18}
# Says when it starts and stops, where, and what it finds the knob set to.
SCRIPT = f"""
say() {{ echo "$1 $JOB $HOST $(cat {KNOB})" >> "$DIARY"; }}
trap 'say down; exit 0' TERM
say up
sleep 86400 & wait
"""


@pytest.fixture(scope="module")
def region(new_module_stack):
    # So short a history that both workflows continue as new in the middle of their work.
    env = {"TW_HISTORY_LIMIT": "40", "TW_SUSPECT_AFTER": "60s", "TW_LOST_AFTER": "120s"}
    return new_module_stack(hosts=3, namespaces=not why_no_namespaces(), env=env)


def post(region, path, body=None):
    answer = region.http.post(f"/api/v1/{path}", json=body)
    assert answer.is_success, answer.text
    return answer.json()


def define(region, name, value):
    post(region, "profiles", {"name": name, "sysctls": {"net.core.somaxconn": value}})


def submit(region, diary, name, **fields):
    env = {"JOB": name, "HOST": "${host.name}", "DIARY": str(diary)}
    spec = {"kind": "job", "name": name, "command": ["sh", "-c", SCRIPT], "env": env, **fields}
    post(region, "jobs", {"spec": spec | {"update": {"min_healthy": "0s"}}})


def lines(diary):
    return (
        [tuple(line.split()) for line in diary.read_text().splitlines()] if diary.exists() else []
    )


def column(region, name):
    return sorted(host[name] or "" for host in region.get("hosts"))


def delete(region, job):
    assert region.http.delete(f"/api/v1/jobs/{job}", params={"volumes": True}).is_success

    def is_gone():
        # Its controller, if it has one, does not run.
        region.http.post(f"/api/v1/jobs/{job}/approve")
        return job not in [each["name"] for each in region.get("jobs")]

    wait_until(is_gone, interval=0.5)


def test_the_store_example_starts_only_after_its_profile_is_verified(region):
    region.tw("apply", STORE)
    hosts = region.tw_json("host", "list")
    assert [(host["entitlement"], host["profile"]) for host in hosts] == [
        ("storage", "low-latency")
    ] * 3
    events = sorted(region.get("events", limit=1000), key=lambda event: event["id"])
    kinds = [e["kind"] for e in events if e["kind"] in ("profile.verified", "operations.approved")]
    verified = started = 0
    for event in events:
        verified += event["kind"] == "profile.verified"
        started += len(event["data"]["tasks"]) if event["kind"] == "operations.approved" else 0
        assert started <= verified, kinds
    assert started == 3
    assert "private copy of /proc/sys" in region.tw("host", "status", "host-1").stdout

    delete(region, "store")
    wait_until(lambda: column(region, "profile") == column(region, "entitlement") == [""] * 3)


def test_a_sysctl_is_really_set_changed_and_restored(region, tmp_path):
    if not region.network:
        pytest.skip(why_no_namespaces())
    diary, machines_own = tmp_path / "diary", Path(KNOB).read_text()

    def knobs():
        return [region.network.run(host, "cat", KNOB) for host in region.network.hosts]

    before = knobs()
    define(region, "tuned", 1111)
    post(region, "entitlements", {"name": "tuned", "profile": "tuned"})
    submit(region, diary, "db", entitlement="tuned", volumes={"data": {"path": "/data"}})
    ((_, _, host, value),) = wait_until(lambda: lines(diary))
    assert value == "1111"

    edit = tmp_path / "edit.json"
    edit.write_text(
        json.dumps({"kind": "profile", "name": "tuned", "sysctls": {"net.core.somaxconn": 2222}})
    )
    assert f"1 at a time: {host}" in region.tw("plan", edit).stdout
    define(region, "tuned", 2222)
    wait_until(lambda: len(lines(diary)) == 3)
    assert lines(diary)[1:] == [("down", "db", host, "1111"), ("up", "db", host, "2222")]

    # The kernel itself refuses this one.
    define(region, "tuned", -5)
    wait_until(lambda: len(lines(diary)) == 5)
    assert lines(diary)[4] == ("up", "db", host, "2222")
    assert region.get(f"hosts/{host}")["closed"] == "set aside"
    assert f"Failed on {host}" in region.tw("profile", "status", "tuned").stdout

    delete(region, "db")
    assert region.tw_json("profile", "retry", "tuned")["hosts"] == [host]
    wait_until(lambda: knobs() == before and column(region, "closed") == [""] * 3)
    assert Path(KNOB).read_text() == machines_own


def test_the_owner_gets_its_hosts_back_from_a_silent_borrower_across_crashes(region, tmp_path):
    diary = tmp_path / "diary"
    define(region, "serving", 1111)
    define(region, "bulk", 2222)
    terms = {"quota": {"hosts": 3}, "lend": {"recall_deadline": "4s"}}
    post(region, "entitlements", {"name": "shop", "profile": "serving", **terms})
    post(region, "entitlements", {"name": "research", "profile": "bulk", "opportunistic": True})
    submit(region, diary, "web", entitlement="shop", count=3, resources=WHOLE_HOST)
    wait_until(lambda: len(lines(diary)) == 3)
    post(region, "jobs/web/scale", {"count": 1})
    wait_until(lambda: region.get("entitlements/shop")["hosts_offered"] == 2)
    batch = {"type": "batch", "retries": 0, "stop": {"timeout": "2s"}, "resources": WHOLE_HOST}
    submit(
        region,
        diary,
        "train",
        entitlement="research",
        count=2,
        controller={"name": "absent"},
        **batch,
    )
    wait_until(lambda: len(lines(diary)) == 7)
    assert column(region, "lent_to") == ["", "research", "research"]
    borrowers = wait_until(
        lambda: [task["pid"] for task in region.get("jobs/train")["tasks"]], holds=all
    )

    post(region, "jobs/web/scale", {"count": 3})
    wait_until(lambda: "recalled" in column(region, "closed"), interval=0.05)
    region.crash("scheduler")
    region.start("scheduler")

    def are_back():
        starts = [line for line in lines(diary)[7:] if line[:2] == ("up", "web")]
        assert len(starts) == 2
        return starts

    starts = wait_until(are_back, timeout=180)
    assert not any(map(psutil.pid_exists, borrowers))
    assert (column(region, "lent_to"), column(region, "profile")) == ([""] * 3, ["serving"] * 3)
    if region.network:
        assert [line[3] for line in lines(diary)[5:7] + starts] == ["2222"] * 2 + ["1111"] * 2

    # With no retry to spend, the evicted tasks run again.
    post(region, "jobs/web/scale", {"count": 2})
    wait_until(lambda: lines(diary)[-1][:2] == ("up", "train"))
    lent = lines(diary)[-1][2]
    assert region.tw_json("entitlement", "recall", "shop", "--deadline", "0s")["hosts"] == [lent]
    wait_until(lambda: region.get("entitlements/shop")["loans"][0]["state"] == "ended")
    status = region.tw("entitlement", "status", "shop").stdout
    assert "Host-hours" in status and status.count("research") == 3
