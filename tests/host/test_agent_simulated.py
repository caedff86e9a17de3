"""Simulated hosts, on real Temporal queues."""

import asyncio

from opentwine.workers.simulated import FleetEntry, SimulatedFleet
from support.agent_rig import TOKEN
from support.waiting import holds_for, wait_until


async def test_simulated_hosts_speak_the_protocol_and_can_be_silenced(new_agent):
    rig = new_agent()
    server = rig.server
    entries = [FleetEntry(facts={"name": name}, token=TOKEN) for name in (rig.name, "bystander")]

    def beats(host):
        return [beat for beat in server.heartbeats if beat["host"] == host]

    def run_tasks():
        old = rig.run("true")
        old.until(state="running", healthy=True)
        new = rig.run("true", job=old.job, generation=2, env={"SIMULATE": "unhealthy"})
        new.until(state="running", healthy=False)
        old.start().until(state="exited")
        rig.run("true", env={"SIMULATE": "crash"}).until(state="backoff", exit_code=1)
        rig.run("true", type="batch").until(state="exited", exit_code=0)
        rig.task("true").stop().start().until(state="exited")
        assert rig.call("FetchImage", job="a", image="a:1")["digest"].startswith("sha256:")
        return new

    def watch_silence():
        others = len(beats("bystander"))
        wait_until(lambda: len(beats("bystander")) > others + 1)
        last = len(beats(rig.name))
        holds_for(lambda: len(beats(rig.name)) == last, 0.7)

    async with SimulatedFleet(entries, [server.url]) as fleet:
        assert [one["facts"]["kind"] for one in server.enrolments] == ["simulated"] * 2
        task = await asyncio.to_thread(run_tasks)
        await fleet.silence(rig.name)
        await asyncio.to_thread(watch_silence)
        server.tear_down = [{"job": task.job, **task.id}]
        fleet.revive(rig.name)
        await asyncio.to_thread(task.until, state="exited")
