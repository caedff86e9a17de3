import asyncio

import pytest

from opentwine.formats.documents import parse_job
from opentwine.planning.jobs.hooks import command_for
from opentwine.schemas.controller import Controller as Settings
from opentwine.sdk.controllers import Probe
from opentwine.sdk.testing import SimulatedJob, approved_tasks, make_request

YES, NO = (200, "ok"), (503, "busy")
PRIMARY, SYNCING = (200, '{"primary": true}'), (200, '{"syncing": true}')


class Agents:
    """Tasks with set replies. One that has none cannot be reached."""

    def __init__(self, *replies):
        self.replies = dict(enumerate(replies))
        self.drain_status, self.drained = 202, []

    async def http(self, index, port, path, method, body, timeout):
        if (method, path) == ("POST", "/drain"):
            self.drained.append(index)
            return self.drain_status, ""
        if self.replies[index] is None:
            raise ConnectionError
        return self.replies[index]


def probe(agents, **settings):
    return Probe(Settings(builtin="probe", http="/safe", port="http", **settings), agents)


CASES = {
    "those that say yes go": ([YES, NO, YES], [], [0, 2]),
    "a primary waits for a replica that says no": ([PRIMARY, NO, NO], [], []),
    "a syncing replica holds everything": ([YES, YES, SYNCING], [], []),
    "a syncing replica is heard although it is unhealthy": ([YES, YES, SYNCING], [2], []),
    "a healthy task that is silent might be syncing": ([YES, YES, None], [], []),
    "a dead task is repaired while another syncs": ([None, YES, SYNCING], [0], [0]),
    "a release that broke the probe can be repaired": ([(404, ""), NO, NO], [0], [0]),
    "an unhealthy task may still refuse": ([NO, NO, NO], [0], []),
    "low orders go first": ([(200, f'{{"order": {n}}}') for n in (2, 1, 1)], [], [1, 2]),
    "JSON that makes no sense is a no": ([(200, '{"safe": "perhaps"}'), NO, NO], [], []),
    "JSON cannot overrule the status": ([(503, '{"safe": true}'), NO, NO], [], []),
}


@pytest.mark.parametrize(("replies", "unhealthy", "expected"), CASES.values(), ids=CASES)
def test_what_the_tasks_say_decides(replies, unhealthy, expected):
    request = make_request(3, range(3), unhealthy, budget=3)
    assert approved_tasks(probe(Agents(*replies)), request) == expected


def test_the_primary_goes_only_when_the_replicas_are_back():
    job = SimulatedJob(5, max_unavailable=3, rounds_down=2)
    job.rollout()
    record = job.run(probe(Agents(YES, PRIMARY, YES, YES, YES)))
    assert record.batches == [[0, 2, 3], [4], [1]]
    assert not record.were_down_together(1, 4)


def test_a_task_is_drained_first_and_stops_only_once_drained_and_safe():
    agents = Agents(NO, NO, NO)
    controller, request = probe(agents, drain={"http": "/drain"}), make_request(3, range(3))
    assert approved_tasks(controller, request) == []
    agents.drain_status = 200
    assert approved_tasks(controller, request) == []
    agents.replies[0], agents.drain_status = YES, 202
    assert approved_tasks(controller, request) == []
    agents.drain_status = 200
    assert approved_tasks(controller, request) == [0]
    assert set(agents.drained) == {0}


class Scripts:
    def __init__(self, **replies):
        self.replies = replies

    async def run(self, index, command, timeout):
        return self.replies[command[0]]


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        (
            {"ask": (0, ""), "drain": (2, "starting\nno replica is in sync\n")},
            "waiting for task 0 to drain: it exited with code 2 (no replica is in sync)",
        ),
        ({"ask": (0, ""), "drain": (127, "not found")}, "it exited with code 127 (not found)"),
        ({"ask": (126, "denied")}, "it exited with code 126 (denied). If it cannot answer"),
    ],
)
def test_a_hook_that_fails_is_shown_with_its_exit_code_and_last_line(replies, reason):
    settings = Settings(builtin="probe", command=["ask"], drain={"command": ["drain"]})
    response = asyncio.run(Probe(settings, Scripts(**replies)).respond(make_request(3, range(3))))
    assert response.ack == []
    assert reason in response.reason


def with_script(name, probe=True):
    controller = {"controller": {"builtin": "probe", "command": ["sh", name]}} if probe else {}
    files = {"files": {name: {"text": "true"}}} if name else {}
    return parse_job({"name": "job", "command": ["run"], **files, **controller})


@pytest.mark.parametrize(
    ("running", "expected"),
    [
        (with_script("", probe=False), None),
        (with_script("new.sh", probe=False), ["sh", "new.sh"]),
        (with_script("old.sh"), ["sh", "old.sh"]),
    ],
)
def test_a_task_that_lacks_the_probes_script_is_asked_as_before(running, expected):
    assert command_for(["sh", "new.sh"], with_script("new.sh"), running) == expected
