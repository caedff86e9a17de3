"""The main part of the demo: deploy etcd, update it under load, and check the result."""

import time
from typing import Any

from ...schemas.views.events import EventView
from .etcd_client import connect
from .figures import Figures
from .narrator import Narrator
from .region import Region, shipped

_SETTING, _NEW_VALUE = "ETCD_SNAPSHOT_COUNT", "20000"
# The members share one machine, so a stall of a second should not cause an election.
_ONE_MACHINE = {"ETCD_ELECTION_TIMEOUT": "5000"}
# A start time that moved by less than this is jitter, not a restart.
_SAME_START = 1.0


def roll_etcd(region: Region, narrator: Narrator) -> Figures:
    job = shipped("etcd.yaml")["etcd"]
    job["env"] |= _ONE_MACHINE
    with connect(_deploy(region, narrator, job)) as members:
        leader, term = members.leader()
        narrator.moment(f"all members are healthy, and task {leader} leads")
        narrator.detail(f"Watch it: {region.page('/jobs/etcd')}")
        starts = members.start_times()

        narrator.chapter("Change a setting, which restarts every member, while a client writes")
        narrator.detail(f"{_SETTING}: {job['env'][_SETTING]} -> {_NEW_VALUE}")
        job["env"][_SETTING] = _NEW_VALUE
        began = time.monotonic()
        with members.writing() as writes:
            region.roll_out(job, lambda: narrator.show_events(region.client, decision))
        took = time.monotonic() - began

        narrator.chapter("Ask etcd itself how that went")
        restarts = {
            i: at for i, at in members.start_times().items() if at > starts[i] + _SAME_START
        }
        figures = Figures(
            members=job["count"],
            leader=leader,
            restart_order=sorted(restarts, key=restarts.__getitem__),
            leader_changes=members.leader()[1] - term,
            acknowledged_writes=len(writes.acknowledged),
            retried_writes=writes.retried,
            failed_writes=writes.failed,
            lost_writes=len(members.missing(writes.acknowledged)),
            slowest_write_seconds=round(writes.slowest, 3),
            rollout_seconds=round(took, 1),
        )
    narrator.fields(figures.as_fields())
    narrator.say()
    if faults := figures.faults():
        narrator.say(f"The demo failed: {'; '.join(faults)}.")
    else:
        narrator.say("The leader went last, and no acknowledged write was lost. All that the job")
        narrator.say("file needed for that was one line: `controller: {builtin: etcd}`.")
    return figures


def _deploy(region: Region, narrator: Narrator, job: dict[str, Any]) -> dict[int, str]:
    """Returns each member's client URL."""
    narrator.chapter(f"Deploy etcd: {job['count']} members, spread over the data centers")
    region.roll_out(job)
    urls = {}
    for task in region.client.tasks.list("etcd"):
        urls[task.index] = f"http://{task.address}:{task.ports['client']}"
        narrator.detail(f"task {task.index}  {task.host}  {task.datacenter}  {urls[task.index]}")
    return urls


def decision(event: EventView) -> str | None:
    """Describes a controller's decision, with the reason that it gave."""
    reason = event.data.get("reason")
    if event.kind == "operations.approved" and reason:
        return f"controller approves  {reason}"
    if event.kind == "controller.held" and reason:
        return f"controller holds     {reason}"
    if event.kind in ("controller.failed", "rollout.succeeded", "rollout.failed"):
        return event.message
    return None
