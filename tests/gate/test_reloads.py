"""Reloads, and stops that wait for them, through the gate on hosts in memory."""

import pytest

from opentwine.formats.documents import parse_job
from opentwine.planning import jobs
from opentwine.planning.gate.reloads import CLIENT_TIMEOUT
from opentwine.schemas.errors import BadInput
from opentwine.schemas.job_warnings import job_warnings
from opentwine.schemas.taskcontrol import Response
from support.world import World

HUP = {"signal": "HUP"}
UPDATE = {"min_healthy": "2s", "max_unavailable": 1, "progress_deadline": "10s"}
LISTING = "{{ jobs.web.healthy }}"


@pytest.fixture
def world():
    return World()


def conf(text, on_change=HUP, **more):
    return {"conf": {"text": text, "template": True, "on_change": on_change, **more}}


def release(world, text, name="job", *, update=(), **fields):
    fields = {"count": 3, "files": conf(text), "update": UPDATE | dict(update)} | fields
    return world.apply(name, **fields)


def processes(world, name="job"):
    found = [
        (slot[1], p) for m in world.machines.values() for slot, p in m.running() if slot[0] == name
    ]
    return [process for _, process in sorted(found, key=lambda pair: pair[0])]


def texts(world):
    return [process.loaded.texts[0] for process in processes(world)]


@pytest.mark.parametrize("update", [{}, {"max_unavailable": 0, "max_surge": 1}])
def test_a_new_text_reloads_one_task_at_a_time_and_restarts_none(world, update):
    job = release(world, "old", update=update, image="registry.example.com/app:1")
    world.run()
    release(world, "new", update=update, image="registry.example.com/app:1")
    seen = []
    world.run(lambda: seen.append(texts(world).count("new")) or not job.state.rolling_out)
    assert (job.state.rollout.state, len(world.starts)) == ("succeeded", 3)
    assert sorted(set(seen)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        {"env": {"A": "1"}},
        {"files": conf("new", mode="0600")},
        {"files": conf("new", "restart")},
        {"files": conf("new") | {"other": {"text": "", "on_change": "ignore"}}},
    ],
)
def test_any_other_change_restarts(world, change):
    release(world, "old")
    world.run()
    release(world, "new", **change)
    world.run()
    assert len(world.starts) == 6


def test_a_reload_waits_at_its_canary(world):
    release(world, "old")
    world.run()
    job = release(world, "new", update={"canary": 1})
    world.idle_for(20)
    assert (job.state.rollout.state, texts(world)) == ("canary", ["new", "old", "old"])
    world.command("job", jobs.promote)
    world.run()
    assert (texts(world), len(world.starts)) == (["new"] * 3, 3)


@pytest.mark.parametrize(
    ("text", "reason"),
    [("sick", "was not healthy within 10s"), ("refused", "did not reload within 10s: its command")],
)
def test_a_bad_reload_reaches_one_task_and_is_reverted_by_a_reload(world, text, reason):
    release(world, "old")
    world.run()
    job, reached = release(world, text, update={"auto_revert": True}), set()

    def is_reverted():
        reached.update(i for i, p in enumerate(processes(world)) if text in p.received.texts)
        return job.state.rollout.is_revert and not job.state.rolling_out

    world.run(is_reverted)
    [failure] = [event.message for event in job.events if event.kind == "rollout.failed"]
    assert reason in failure
    assert (reached, texts(world), len(world.starts)) == ({0}, ["old"] * 3, 3)
    assert job.state.rollout.state == "succeeded"


def test_a_controller_is_asked_about_a_reload_as_a_flagged_restart(world):
    job = release(world, "old", controller={"name": "own"})
    world.run()
    job.controller = lambda request: Response(ack=[])
    release(world, "new", controller={"name": "own"})
    world.idle_for(5)
    assert {(op.kind, op.reload) for op in job.requests[-1].pending} == {("restart", True)}
    assert texts(world) == ["old"] * 3


@pytest.mark.parametrize(("changed", "starts"), [("cert", 1), ("password", 2)])
def test_a_secret_reloads_only_if_it_says_so(world, changed, starts):
    world.secrets.update(cert=[1], password=[1])
    secrets = {"cert": {"file": "cert", "on_change": HUP}, "password": {"env": "PASSWORD"}}
    world.apply(secrets=secrets)
    world.run()
    world.secrets[changed].append(2)
    world.command("job", jobs.renew_secrets, [changed])
    world.run()
    assert (processes(world)[0].loaded.secrets[changed], len(world.starts)) == (2, starts)


@pytest.mark.parametrize(("on_change", "starts"), [("ignore", 4), ("restart", 6)])
def test_moving_a_member_restarts_the_others_only_without_on_change(world, on_change, starts):
    world.apply(count=3, files=conf("{{ tasks }}", on_change), update=UPDATE)
    world.run()
    world.command("job", jobs.replace, 0)
    world.run()
    assert len(world.starts) == starts


@pytest.fixture
def proxied(world):
    """The job `web`, and a proxy that started before there was such a job."""
    release(world, LISTING, "proxy", count=2)
    world.run()
    assert [p.loaded.listed for p in processes(world, "proxy")] == [{"web": []}] * 2
    web = world.apply("web", count=3, update=UPDATE)
    world.run()
    world.idle_for(3)
    return web


@pytest.mark.parametrize(
    "cause",
    [
        lambda world: world.command("web", jobs.restart),
        lambda world: world.command("web", jobs.stop),
        lambda world: world.command("web", jobs.replace, 1),
        lambda world: world.drain(world.healthy("web")[0][1]),
    ],
    ids=["restart", "stop", "replace", "drain"],
)
def test_a_task_is_stopped_only_once_no_client_lists_it(world, proxied, cause):
    still_listed, began = [], world.now

    def on_stop(job, index, _):
        if job is proxied:
            serving = [p for p in processes(world, "proxy") if p.healthy]
            still_listed.append(any(index in p.loaded.listed["web"] for p in serving))

    world.on_stop = on_stop
    world.command("proxy", jobs.pause)
    cause(world)
    world.run()
    assert set(still_listed) == {False}
    assert world.now - began < CLIENT_TIMEOUT


def cut_off_a_proxy(world):
    """Returns a task of `web` that is on another host."""
    host = world.healthy("proxy")[0][1]
    world.cut_off(host)
    return next((index, at) for index, at in world.healthy("web") if at != host)


def test_a_client_that_does_not_answer_holds_a_stop_for_a_bounded_time(world, proxied):
    task = cut_off_a_proxy(world)
    world.apply("web", count=3, update=UPDATE | {"max_unavailable": 2})
    world.command("web", jobs.restart, task[0])
    world.idle_for(int(CLIENT_TIMEOUT) - 2)
    assert task in world.healthy("web")
    assert "waits for job proxy to reload before it stops" in proxied.state.job.waiting
    world.run(lambda: task not in world.healthy("web"), steps=5)
    assert [event.kind for event in proxied.events].count("task.clients_late") == 1


def test_a_deadline_ends_the_wait_for_clients(world, proxied):
    stop = {"update": UPDATE | {"max_unavailable": 3}, "stop": {"timeout": "2s"}}
    world.apply("web", count=3, **stop)
    world.run()
    task = cut_off_a_proxy(world)
    world.drain(task[1], "recall", deadline=world.now + 10)
    world.run(lambda: task not in world.healthy("web"), steps=10)


def test_a_job_with_on_change_is_kept_off_an_older_agent(world):
    for host in world.hosts.values():
        host.features = ()
    job = release(world, "text")
    world.idle_for(3)
    assert "the feature reload" in job.state.job.waiting


@pytest.mark.parametrize(
    ("fields", "mistake"),
    [
        ({"files": conf("", "reload")}, "use restart, ignore, {signal: HUP} or"),
        ({"files": conf("", {})}, "exactly one of signal and command"),
        ({"files": conf("", {"signal": "KILL"})}, "KILL would end the task"),
        ({"files": conf("", {"command": ["${ports.a}"]})}, "not among the job's ports"),
        ({"files": conf(LISTING, "restart")}, "would restart the job without end"),
        ({"secrets": {"a": {"env": "A", "on_change": HUP}}}, "cannot go with env"),
    ],
)
def test_mistakes_are_named(fields, mistake):
    with pytest.raises(BadInput) as refusal:
        parse_job({"name": "web", "command": ["run"], **fields})
    assert mistake in str(refusal.value)


@pytest.mark.parametrize(("on_change", "warnings"), [("restart", 1), (HUP, 0)])
def test_a_healthy_list_that_restarts_its_task_gets_a_warning(on_change, warnings):
    spec = parse_job({"name": "proxy", "command": ["run"], "files": conf(LISTING, on_change)})
    assert len(job_warnings(spec)) == warnings
