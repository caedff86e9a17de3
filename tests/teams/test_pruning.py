"""Old revisions, rollouts and values of secrets go, and what a task or a revert needs stays."""

import asyncio

import pytest
from pydantic import SecretStr

from opentwine.activities import job_commands, pruning
from opentwine.planning import jobs as commands
from opentwine.planning.jobs.history import History, StoredRevision, StoredRollout, expired
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.messages.agent_api import LaunchRequest
from opentwine.schemas.messages.rollout import Revert, RolloutInput
from opentwine.store.shard import launches

KEY = SecretStr("k" * 43)
USES_SECRET = {"entitlement": "staging", "secrets": {"password": {"env": "PASSWORD"}}}
OLD, RECENT = 1, 200


def history(*outcomes, renewed=None, in_use=()):
    """Revisions from 1 up, each with one old rollout that has the revision's number as its id."""
    numbered = list(enumerate(outcomes, 1))
    return History(
        [StoredRevision(n, OLD, (renewed or {}).get(n)) for n, _ in numbered],
        [StoredRollout(n, n, state, OLD) for n, state in numbered],
        in_use,
    )


@pytest.mark.parametrize(
    ("given", "gone"),
    [
        pytest.param(history(*["succeeded"] * 4), [1, 2], id="the newest stay"),
        pytest.param(
            history(*["succeeded"] * 3, *["failed"] * 3), [1, 4], id="the newest good ones stay"
        ),
        pytest.param(history(*["succeeded"] * 4, in_use=[1]), [2], id="one in use stays"),
        pytest.param(
            history(*["failed"] * 6, in_use=[1], renewed={1: 2, 2: 4}),
            [3],
            id="its copies with newer secrets stay",
        ),
    ],
)
def test_which_revisions_go_with_their_rollouts(given, gone):
    assert expired(given, before=100, keep=2) == (gone, gone)


def test_a_recent_or_open_rollout_keeps_its_revision_its_fallback_and_what_it_reverts():
    revisions = [StoredRevision(n, OLD) for n in range(1, 9)]
    rollouts = [
        StoredRollout(1, 2, "failed", OLD, reverted_by=2),
        StoredRollout(2, 3, "failed", RECENT),
        StoredRollout(3, 5, "canary", None, fallback_revision=4),
    ]
    assert expired(History(revisions, rollouts), before=100, keep=2) == ([1, 6], [])


def test_of_a_revision_s_old_rollouts_only_those_that_say_how_it_fared_stay():
    states = ["succeeded", "succeeded", "superseded", "superseded"]
    rollouts = [StoredRollout(id, 1, state, OLD) for id, state in enumerate(states, 1)]
    assert expired(History([StoredRevision(1, OLD)], rollouts), before=100, keep=2) == ([], [1, 3])


def prune(region, days):
    """Returns the revisions and the versions of the secret that are left after so many days."""
    settings = region.settings.model_copy(update={"keep_revisions": 2})
    region._ahead += days * 86_400
    for store in region.database.stores.values():
        asyncio.run(pruning.prune(store, settings))
    region._ahead -= days * 86_400
    columns = ("number FROM revisions", "version FROM secrets")
    return [[n for (n,) in region.sql(f"SELECT {each} ORDER BY 1")] for each in columns]


def set_secret(region, value):
    region.run(job_commands.set_secrets, SYSTEM, KEY, "staging", {"password": value})


def password(region):
    (task,) = region.status("web").tasks
    wanted = [{"index": 0, "generation": task.generation}]
    asked = LaunchRequest(host=task.host, agent_id=task.host, job="web", attempts=wanted)
    return region.run(launches.launches_for, KEY, asked)[0].secrets["password"]


def test_a_task_and_a_revert_find_their_revision_and_secret_after_pruning(region):
    set_secret(region, "first")
    region.apply("web", **USES_SECRET)
    for value in ("second", "third"):
        set_secret(region, value)
        region.settle()
    # No round runs, so the task stays at revision 3.
    for number in range(4, 8):
        set_secret(region, f"of revision {number}")
    assert prune(region, days=6) == [[1, 2, 3, 4, 5, 6, 7]] * 2
    assert prune(region, days=8) == [[2, 3, 6, 7]] * 2
    assert password(region) == "third"

    def revert(**to):
        request = RolloutInput(revert=Revert(job="web", **to))
        submission = region.run(job_commands.submit, job_commands.Origin(SYSTEM), request)
        region.settle()
        return submission.revision, password(region)

    assert revert() == (8, "third")
    assert revert(to=2) == (9, "second")

    region.run(job_commands.run, SYSTEM, "web", commands.delete)
    region.settle()
    assert prune(region, days=8) == [[8, 9], [7]]
    assert region.sql("SELECT revision FROM rollouts ORDER BY 1") == [(8,), (9,)]


def test_nothing_is_pruned_while_an_entitlement_moves_between_databases(separate_databases):
    region = separate_databases
    set_secret(region, "first")
    set_secret(region, "second")
    for number in range(4):
        region.submit("web", entitlement="staging", args=[str(number)])
    for moving_to, left in (("shard-2", [[1, 2, 3, 4], [1, 2]]), (None, [[3, 4], [2]])):
        query = "UPDATE entitlements SET moving_to = %(to)s WHERE name = 'staging' RETURNING name"
        region.sql(query, to=moving_to)
        region.exchange()
        assert prune(region, days=8) == left
