"""Whose turn it is in a Patroni cluster. test_real_patroni.py runs the real one."""

import pytest

from opentwine.sdk.controllers.patroni_order import Cluster, next_step
from opentwine.sdk.controllers.quorum import View
from opentwine.sdk.testing import make_operation, make_request

ALL = range(3)


def cluster(count=3, primary=0, sync=(1,), silent=(), behind=(), **fields):
    members = frozenset(range(count))
    answering = members - set(silent)
    serving = answering if primary is not None else frozenset()
    view = View(primary, answering, serving, serving - set(behind), members, late=frozenset(sync))
    return Cluster(view, **{"synchronous": True} | fields)


def drain(task):
    return make_operation(task, "stop", "maintenance")


def asked(pending, unhealthy=(), tasks=3, **fields):
    return make_request(tasks, pending, unhealthy, **fields)


# What is approved, or the task to switch over to, or a part of the reason for doing neither.
STEPS = {
    "an asynchronous replica goes first": (asked(ALL), cluster(), [2]),
    "then the synchronous standby": (asked([0, 1]), cluster(), [1]),
    "the primary hands over to the synchronous standby": (asked([0]), cluster(sync=[2]), 2),
    "the former primary then goes": (asked([0]), cluster(primary=1, sync=[2]), [0]),
    "a drained primary hands over too": (asked([drain(0)]), cluster(), 1),
    "a reload needs no switchover": (asked([make_operation(0, reload=True)]), cluster(), [0]),
    "with no synchronous standby the primary waits": (asked([0]), cluster(sync=[]), "synchronous"),
    "in asynchronous mode any replica will do": (
        asked([0]),
        cluster(sync=[], synchronous=False, nofailover={1}),
        2,
    ),
    "no replica may be promoted": (
        asked([0]),
        cluster(synchronous=False, nofailover={1, 2}),
        "may be promoted",
    ),
    "nothing restarts while a replica lags": (asked(ALL), cluster(behind=[2]), "task 2 to catch"),
    "there is no switchover while one lags": (asked([0]), cluster(behind=[2]), "task 2 to catch"),
    "a lagging replica may be drained": (asked([drain(2)]), cluster(behind=[2]), [2]),
    "a replica that is down is repaired": (asked(ALL, [2]), cluster(silent=[2]), [2]),
    "a replica that is down holds the rest": (asked([0, 1], [2]), cluster(silent=[2]), "rejoin"),
    "strict mode keeps its only standby": (
        asked([1], tasks=2),
        cluster(2, strict=True),
        "block writes",
    ),
    "strict mode keeps a primary that would be the only standby": (
        asked([0]),
        cluster(strict=True, nosync={2}),
        "block writes",
    ),
    "strict mode lets a standby go that another can replace": (
        asked([1]),
        cluster(strict=True),
        [1],
    ),
    "a paused cluster is left alone": (asked(ALL), cluster(paused=True), "patronictl resume"),
    "a failover is not disturbed": (asked(ALL), cluster(primary=None), "promote a primary"),
    "with no primary the dead are repaired": (
        asked(ALL, [0]),
        cluster(primary=None, silent=[0]),
        [0],
    ),
    "a lost primary is not replaced before another is promoted": (
        asked([make_operation(0, "move", "failure")], [0]),
        cluster(primary=None, silent=[0]),
        "cannot find the leader",
    ),
    "the only member restarts": (asked([0], tasks=1), cluster(1, sync=[]), [0]),
    "the only member does not start again empty": (
        asked([make_operation(0, "move", "maintenance")], tasks=1),
        cluster(1, sync=[]),
        "lose the data",
    ),
    "a member is added": (asked([make_operation(3, "start", "scale")], count=4), cluster(), [3]),
    "a primary that is scaled away hands over": (
        asked([make_operation(2, "stop", "scale")], count=2),
        cluster(primary=2),
        1,
    ),
}


@pytest.mark.parametrize(("request_", "seen", "expected"), STEPS.values(), ids=STEPS)
def test_the_next_step(request_, seen, expected):
    step = next_step(request_, seen)
    approved = [operation.task for operation in step.operations]
    assert approved == (expected if isinstance(expected, list) else [])
    assert step.switch_to == (expected if isinstance(expected, int) else None)
    assert not isinstance(expected, str) or expected in step.reason
