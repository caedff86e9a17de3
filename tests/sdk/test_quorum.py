import random

import pytest

from opentwine.sdk import Controller, approve
from opentwine.sdk.controllers import Etcd, Patroni, ZooKeeper
from opentwine.sdk.controllers.etcd_members import Member, Roster, changes_for, overdue_changes
from opentwine.sdk.controllers.quorum import Unsafe, View, next_turn, successor
from opentwine.sdk.controllers.zookeeper_members import Ensemble
from opentwine.sdk.testing import (
    SimulatedJob,
    approved_tasks,
    make_operation,
    make_request,
    make_task,
)

ALL = range(5)


def view(count=5, leader=2, silent=(), behind=()):
    members = frozenset(range(count))
    answering = members - set(silent)
    serving = answering if leader is not None else frozenset()
    return View(leader, answering, serving, serving - set(behind), members)


def move(task, cause="failure"):
    return make_operation(task, "move", cause)


TURNS = {
    "a follower goes first": (make_request(5, [2, 3, 4]), view(), [3]),
    "the leader goes when alone": (make_request(5, [2]), view(), [2]),
    "a lagging member holds the others": (make_request(5, [0]), view(behind=[4]), []),
    "a lagging member may itself go": (make_request(5, ALL), view(behind=[4]), [4]),
    "a member that has just restarted holds": (make_request(5, [1], [0], budget=1), view(), []),
    "repairs go first, together": (make_request(5, ALL, [3, 4]), view(silent=[3, 4]), [3, 4]),
    "a member that is down holds the rest": (make_request(5, [0], [4]), view(silent=[4]), []),
    "members that only the controller cannot reach are not broken": (
        make_request(5, ALL),
        view(leader=None, silent=ALL),
        [],
    ),
    "with no quorum the dead are repaired and the living left alone": (
        make_request(5, ALL, ALL),
        view(leader=None, silent=[0, 1, 2]),
        [0, 1, 2],
    ),
    "with no quorum nobody starts again empty": (
        make_request(3, [move(0), move(1)], [0, 1, 2]),
        view(3, None, silent=[0, 1]),
        [],
    ),
    "members that run but elect nobody get new settings": (
        make_request(3, [0, 1, 2]),
        view(3, None),
        [0],
    ),
    "the fix for a wrong health check gets through": (
        make_request(5, ALL, ALL, budget=0),
        view(),
        [0],
    ),
    "lost members are replaced one by one": (
        make_request(5, [move(3), move(4)], [3, 4], budget=0),
        view(silent=[3, 4]),
        [3],
    ),
    "no budget, no turn": (make_request(5, ALL, budget=0), view(), []),
    "a single member can be rolled": (make_request(1, [0]), view(1, 0), [0]),
    "two members can be rolled": (make_request(2, [0, 1]), view(2, 0), [1]),
    "a maintenance does not move the only copy": (
        make_request(1, [move(0, "maintenance")]),
        view(1, 0),
        [],
    ),
}


@pytest.mark.parametrize(("asked", "seen", "expected"), TURNS.values(), ids=TURNS)
def test_whose_turn_it_is(asked, seen, expected):
    turn = next_turn(asked, seen)
    assert [operation.task for operation in turn.operations] == expected
    assert turn.reason


def test_leadership_goes_to_a_member_that_is_already_updated():
    tasks = [make_task(index, revision=2 if index == 3 else 1) for index in ALL]
    assert successor(make_request(tasks, [2]), view()) == 3


@pytest.mark.parametrize("controller", [Etcd(), ZooKeeper(), Patroni()])
def test_stopping_the_whole_job_is_never_held(controller):
    stops = [make_operation(index, "stop", "scale") for index in range(3)]
    assert approved_tasks(controller, make_request(3, stops, count=0)) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_refusals_change_neither_the_order_nor_how_many_are_down(seed):
    leader = random.Random(seed).randrange(5)

    class Quorum(Controller):
        async def decide(self, request):
            seen = view(leader=leader, silent=request.unhealthy)
            return approve(next_turn(request, seen).operations)

    job = SimulatedJob(5, refusals=0.5, rounds_down=2, seed=seed)
    job.rollout()
    record = job.run(Quorum())
    assert (record.finished, record.worst_down, record.order[-1]) == (True, 1, leader)


def placed(index, address=None):
    return make_task(index, address=address or f"127.0.0.{index + 1}", ports={"raft": 2380})


def roster(*extra):
    members = [
        Member(ID=10 + i, name=f"etcd-{i}", peerURLs=[f"http://127.0.0.{i + 1}:2380"])
        for i in range(3)
    ]
    return Roster([*members, *extra], {0: 10, 1: 11})


def test_an_etcd_member_that_was_moved_without_asking_is_seated_afterwards():
    request = make_request([placed(0), placed(1), placed(2, "127.0.0.9")], unhealthy=[2])
    changes = overdue_changes(request, view(3, 0, silent=[2]), roster())
    assert [(change.verb, change.body) for change in changes] == [
        ("remove", {"ID": "12"}),
        ("add", {"peerURLs": ["http://127.0.0.9:2380"], "isLearner": False}),
    ]


def test_an_etcd_member_whose_port_changed_keeps_its_identity():
    changed = make_task(2, address="127.0.0.3", ports={"raft": 2381})
    request = make_request([placed(0), placed(1), changed], unhealthy=[2])
    (change,) = overdue_changes(request, view(3, 0, silent=[2]), roster())
    assert (change.verb, change.body["peerURLs"]) == ("update", ["http://127.0.0.3:2381"])


def test_an_etcd_member_from_outside_the_job_is_never_removed():
    outsider = Member(ID=99, name="old-cluster", peerURLs=["http://127.0.0.99:2380"])
    stop = make_operation(2, "stop", "scale")
    request = make_request(map(placed, range(3)), [stop], [2], count=2)
    changes = changes_for(request, view(3, 0, silent=[2]), roster(outsider), stop)
    assert [change.body for change in changes] == [{"ID": "12"}]


def test_no_etcd_member_is_removed_if_the_rest_have_no_quorum():
    stop = make_operation(1, "stop", "scale")
    request = make_request(map(placed, range(3)), [stop], [2], count=2)
    with pytest.raises(Unsafe, match="no quorum"):
        changes_for(request, view(3, 0, silent=[2]), roster(), stop)


def ensemble(*roles, client=";0.0.0.0:2181"):
    lines = [f"server.{i}=127.0.0.{i + 1}:2888:3888:{role}{client}" for i, role in enumerate(roles)]
    return Ensemble.parse("\n".join(["serverId=0", *lines]), zookeeper_task(0), "secure")


def zookeeper_task(index):
    ports = {"client": 2181, "secure": 2281, "quorum": 2888, "election": 3888}
    return make_task(index, address=f"127.0.0.{index + 1}", ports=ports)


VOTER, OBSERVER = "participant", "observer"


@pytest.mark.parametrize(("client", "end"), [(";0.0.0.0:2181", ";127.0.0.9:2181"), ("", "")])
def test_a_zookeeper_server_that_moves_keeps_its_role_and_its_kind_of_client_port(client, end):
    to = zookeeper_task(8).model_dump()
    members = ensemble(VOTER, VOTER, VOTER, OBSERVER, client=client)
    for index, role in ((2, VOTER), (3, OBSERVER)):
        change = members.change_for(view(4, 0), make_operation(index, "move", to=to))
        assert change.arguments == ("-add", f"server.{index}=127.0.0.9:2888:3888:{role}{end}")


def test_zookeeper_observers_do_not_count_towards_the_majority():
    members = ensemble(VOTER, VOTER, VOTER, OBSERVER, OBSERVER)
    with pytest.raises(Unsafe, match="no quorum"):
        members.change_for(view(5, 0, silent=[1]), make_operation(2, "stop", "scale"))
    leaving = make_operation(4, "stop", "scale")
    assert members.change_for(view(5, 0, silent=[1, 3]), leaving).arguments == ("-remove", "4")


def test_a_new_zookeeper_task_that_observes_is_added_as_an_observer():
    request = make_request(map(zookeeper_task, range(2)))
    assert ensemble(VOTER).overdue_change(request, view(2, 0), {1}).server.role == OBSERVER
    assert ensemble(VOTER).overdue_change(request, view(2, 0)).server.role == VOTER
