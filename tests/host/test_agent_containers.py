"""The agent with its container driver."""

import json

from support.agent_rig import is_alive
from support.images import busybox_image, mounts_under, needs_containers
from support.waiting import wait_until

pytestmark = needs_containers()


def test_a_container_lasts_through_an_agents_restart_a_power_cut_and_an_update(new_agent, tmp_path):
    agent = new_agent().start_agent()
    image = busybox_image(tmp_path).name
    digest = agent.call("FetchImage", job="store", image=image)["digest"]

    def attempt(generation):
        return agent.task(
            "trap exit TERM; cat /etc/who >> ${volumes.data}/starts; echo up; sleep 600 & wait",
            job="store",
            generation=generation,
            image=image,
            files={"/etc/who": {"text": "{{ volumes.data }}\n", "template": True}},
            volumes={"data": {"path": "/data"}},
            discover=["db"],
            health={"command": ["test", "-s", "/data/starts"], "timeout": "30s"},
            launch={"image_digest": digest},
        )

    def starts():
        return (agent.folder / "volumes/store.0.0/data/starts").read_text().split()

    first = attempt(1)
    assert first.step("MakeRootFilesystem") == {"error": None}
    pid = first.start().until(healthy=True)["pid"]
    wait_until(lambda: '"healthy":true' in (agent.folder / "slots/store.0.json").read_text())

    agent.kill_agent()
    agent.start_agent()
    listing = first.ask("exec", command=["sh", "-c", "cat $TW_ENDPOINTS_FILE"]).finish()
    assert json.loads(listing.text()) == {"db": []}
    assert first.report["pid"] == pid and is_alive(pid)

    agent.cut_power()
    assert not is_alive(pid) and not mounts_under(agent.folder)
    agent.start_agent()
    wait_until(lambda: first.logs() == "up\nup\n")
    assert first.ask("logs").finish().marks()[0].endswith("Its host restarted.")
    assert first.logs(previous=True) == "up\n"

    second = attempt(2).start()
    wait_until(lambda: starts() == ["/data"] * 3)
    first.until(state="exited", restarts=1)
    second.tear_down()
    assert not mounts_under(agent.folder) and not list(agent.folder.glob("attempts/*"))
