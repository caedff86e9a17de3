"""What Temporal's UI shows of a rollout that is held at its canary."""

import asyncio
import time

from temporalio.api.enums.v1 import EventType
from temporalio.api.sdk.v1 import WorkflowMetadata

from support.waiting import eventually

SUMMARIZED = (EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED, EventType.EVENT_TYPE_TIMER_STARTED)
WATCHED_SECONDS = 20


async def test_a_held_rollout_tells_its_story_and_adds_hardly_any_events(new_stack):
    stack = new_stack(hosts=2)
    job = {"kind": "job", "name": "web", "command": ["sleep", "600"], "count": 3}
    job["update"] = {"canary": 1, "min_healthy": "0s"}
    stack.http.post("/api/v1/jobs", json={"spec": job})
    await eventually(lambda: stack.get("jobs/web")["settled"])
    made = stack.http.post("/api/v1/jobs", json={"spec": job | {"env": {"V": "2"}}}).json()
    client = await stack.temporal_client(direct=True)
    handles = [client.get_workflow_handle(each) for each in (made["workflow_id"], "job/web")]

    async def details():
        query = "__temporal_workflow_metadata"
        found = [await each.query(query, result_type=WorkflowMetadata) for each in handles]
        return [each.current_details for each in found]

    async def events():
        return [event for each in handles for event in (await each.fetch_history()).events]

    said = "1 of 3 updated; tasks 1, 2: waits for the canary to be promoted"
    await eventually(details, holds=lambda texts: all(text.startswith(said) for text in texts))
    timers = lambda found: found[-1].event_type == EventType.EVENT_TYPE_TIMER_STARTED  # noqa: E731
    before = await eventually(events, holds=timers)
    began = time.monotonic()
    while time.monotonic() - began < WATCHED_SECONDS:
        # The target is 30 a minute. One check that was already on its way adds about 11.
        assert len(await events()) - len(before) <= 30 * WATCHED_SECONDS / 60 + 11
        await asyncio.sleep(1)

    shown = [e.user_metadata.summary.data.decode() for e in before if e.event_type in SUMMARIZED]
    assert all(shown)
    assert any("start task 0 on host-" in summary for summary in shown)
    assert any("check whether canary is healthy: revision 2 of web" in summary for summary in shown)
